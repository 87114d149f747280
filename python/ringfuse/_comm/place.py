"""Where this rank is in the job, as a script asks for it. Ringfuse's own code asks `world`."""

from __future__ import annotations

import functools
from collections.abc import Callable

from . import world
from .process_sets import note_read


def _noted(read: Callable[[], int]) -> Callable[[], int]:
    @functools.wraps(read, assigned=("__name__", "__qualname__", "__doc__"))
    def fact() -> int:
        value = read()
        note_read(read.__name__)
        return value

    return fact


rank, size = _noted(world.rank), _noted(world.size)
local_rank, local_size = _noted(world.local_rank), _noted(world.local_size)
cross_rank, cross_size = _noted(world.cross_rank), _noted(world.cross_size)
