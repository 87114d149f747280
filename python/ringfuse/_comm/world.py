"""The process's one communicator."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._base.exiting import at_exit
from .._core import Communicator, RingfuseError
from . import bootstrap, elastic_client
from .process_sets import NotInitializedError, drain, start_process_sets, stop_process_sets

current: Communicator | None = None
_joined_in = 0  # The process that made `current`.
_cancel_at_exit: Callable[[], None]
_lock = threading.RLock()


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Joins the job that a launcher started; with no launcher, the job has one rank.

    Every rank calls it. It reads the settings from the environment, and does nothing the second
    time. `comm`, a list of the launcher's ranks or an mpi4py communicator, narrows the job.
    `process_sets` is a list of `ProcessSet`, the same on all ranks.
    """
    global current, _joined_in, _cancel_at_exit
    if current is not None and _joined_in != os.getpid():
        raise RingfuseError(
            f"process {_joined_in} has joined the job as this rank, so a child that it forks "
            "cannot call init too; the child can read rank() and size() without it"
        )
    with _lock:
        if current is not None:
            return
        is_elastic = elastic_client.is_elastic()
        if is_elastic and (comm or (process_sets and not isinstance(process_sets, str))):
            raise ValueError(
                "the ranks of an elastic job change, so its init takes no comm and no process "
                "sets; call add_process_set inside the function that `run` wraps"
            )
        _joined_in = os.getpid()
        current = bootstrap.watched(
            elastic_client.join if is_elastic else lambda: bootstrap.join(comm)
        )
        _cancel_at_exit = at_exit(_shut_down_at_exit)
        try:
            start_process_sets(current, process_sets, comm)
        except BaseException:
            shutdown()
            raise


def shutdown() -> None:
    """Ends the job for all ranks, and fails what is pending. It also runs when Python exits."""
    try:
        if _joined_in == os.getpid():
            drain()
    finally:
        _end()


def end_after_crash() -> None:
    """After an uncaught exception the peers may never make the calls that a drain waits for."""
    if hasattr(sys, "last_value"):
        _end()


def _shut_down_at_exit() -> None:
    end_after_crash()
    if current is not None:
        shutdown()


def _end() -> None:
    global current
    with _lock:
        ending, current = current, None
        if ending is not None:
            _cancel_at_exit()
            ending.shutdown()
            elastic_client.leave()
            stop_process_sets()


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not since."""
    return current is not None


def communicator() -> Communicator:
    running = current
    if running is None:
        raise NotInitializedError
    return running


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return communicator().rank()


def size() -> int:
    """The number of processes in the job."""
    return communicator().size()


def local_rank() -> int:
    """This process's number among those on its host."""
    return elastic_client.place.get("LOCAL_RANK", communicator().local_rank())


def local_size() -> int:
    """The number of processes on this host."""
    return communicator().local_size()


def cross_rank() -> int:
    """This process's number among those with its `local_rank()`."""
    return elastic_client.place.get("CROSS_RANK", communicator().cross_rank())


def cross_size() -> int:
    """The number of processes with this one's `local_rank()`."""
    return elastic_client.place.get("CROSS_SIZE", communicator().cross_size())


def is_homogeneous() -> bool:
    """Whether all hosts have the same number of processes."""
    return communicator().is_homogeneous()
