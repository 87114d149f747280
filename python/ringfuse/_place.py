"""Where this rank is in the job, as a script asks for it. Ringfuse's own code asks `_job`."""

from __future__ import annotations

import functools
from collections.abc import Callable

from . import _job
from ._process_sets import note_read


def _noted(read: Callable[[], int]) -> Callable[[], int]:
    @functools.wraps(read, assigned=("__name__", "__qualname__", "__doc__"))
    def fact() -> int:
        value = read()
        note_read(read.__name__)
        return value

    return fact


rank, size = _noted(_job.rank), _noted(_job.size)
local_rank, local_size = _noted(_job.local_rank), _noted(_job.local_size)
cross_rank, cross_size = _noted(_job.cross_rank), _noted(_job.cross_size)
