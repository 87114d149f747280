"""The process's one communicator."""

from __future__ import annotations

import atexit
import threading
from typing import Any

from ._core import Communicator

current: Communicator | None = None
_lock = threading.RLock()


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Joins the job that `mpirun` or `srun` started; with no launcher, the job has one rank.

    Every rank calls it. It reads the settings from the environment, and does nothing the second
    time. `comm` and `process_sets` must be empty: a job is always all of its ranks.
    """
    global current
    if comm not in (None, [], ()) or process_sets:
        raise NotImplementedError("Ringfuse runs on all ranks only: omit comm and process_sets")
    with _lock:
        if current is None:
            current = Communicator()
            atexit.register(shutdown)


def shutdown() -> None:
    """Ends the job for all ranks, and fails what is pending. It also runs when Python exits."""
    global current
    with _lock:
        ending, current = current, None
        if ending is not None:
            atexit.unregister(shutdown)
            ending.shutdown()


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not since."""
    return current is not None


def communicator() -> Communicator:
    running = current
    if running is None:
        raise ValueError("Ringfuse has not been initialized; call ringfuse.init() first")
    return running


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return communicator().rank()


def size() -> int:
    """The number of processes in the job."""
    return communicator().size()


def local_rank() -> int:
    """This process's number among those on its host."""
    return communicator().local_rank()


def local_size() -> int:
    """The number of processes on this host."""
    return communicator().local_size()
