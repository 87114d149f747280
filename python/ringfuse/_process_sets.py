"""The set of ranks that a collective runs on."""

from __future__ import annotations

from . import _job
from ._core import Communicator


class ProcessSet:
    """All the ranks of the job. `global_process_set` is the only instance."""

    def __repr__(self) -> str:
        return "global_process_set"


global_process_set = ProcessSet()


def communicator_of(process_set: ProcessSet) -> Communicator:
    if process_set is not global_process_set:
        raise ValueError(f"the process set {process_set!r} does not exist; use global_process_set")
    return _job.communicator()
