"""The sets of ranks that collectives run on."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections.abc import Iterable
from typing import Any, Callable

import numpy as np

from .._core import Communicator, RingfuseError


class NotInitializedError(RingfuseError, ValueError):
    """Horovod raises one of these types from its collectives, and the other from `rank`."""

    def __init__(self, *_: object) -> None:
        super().__init__("Ringfuse has not been initialized; call init() first")


def _is_mpi_communicator(value: object) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(value, mpi.Comm)


class ProcessSet:
    """Some of the job's ranks, to register through `init` or `add_process_set`."""

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        if _is_mpi_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError("a ProcessSet takes rank numbers or an mpi4py communicator") from None

    def size(self) -> int | None:
        """The number of members, or None if the set is not registered."""
        if self is global_process_set:
            note_read("size")
        return None if self.process_set_id is None or self.ranks is None else len(self.ranks)

    def rank(self) -> int | None:
        """This rank's place among the members, or None if the set is not registered."""
        if self is global_process_set:
            note_read("rank")
        return None if self.process_set_id is None else communicator_of(self).rank()

    def included(self) -> bool | None:
        """Whether this rank is a member, or None if the members are not known yet."""
        if self.ranks is None:
            return None
        return communicator_of(global_process_set).rank() in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )


class PrivateSet(ProcessSet):
    """All ranks of a communicator that `init` and `shutdown` know nothing of."""

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(range(communicator.size()))
        self.process_set_id = -1
        self.communicator = communicator


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

# By id: every registered set, and the communicators of those that this rank is a member of.
_registered: dict[int, ProcessSet] = {}
_communicators: dict[int | None, Communicator] = {}

# With a set and its new communicator, or None, for adapters whose calls bypass Python.
on_communicator: list[Callable[[ProcessSet, Communicator | None], None]] = []
# Before a join, or the end of a set: to wait for the calls that a framework has yet to make.
on_drain: list[Callable[[], None]] = []
on_regroup: list[Callable[[], None]] = []
# After an elastic job has changed its ranks: to drop the part of a step that a new rank lacks.
on_reset: list[Callable[[], None]] = []
# When the script reads "rank", "size" or the like, which a traced function would keep for ever.
on_read: list[Callable[[str], None]] = []


def note_read(fact: str) -> None:
    for callback in on_read:
        callback(fact)


def size_of(process_set: ProcessSet) -> int:
    """For Ringfuse's own use, which `on_read` does not hear of."""
    return len(process_set.ranks or ()) or 1


def call_on_reset(method: Callable[[], None]) -> None:
    """For as long as its object lives, which this does not prolong."""

    def call() -> None:
        if (alive := reference()) is not None:
            alive()

    reference = weakref.WeakMethod(method, lambda _: on_reset.remove(call))
    on_reset.append(call)


def communicator_of(process_set: ProcessSet) -> Communicator:
    try:
        return _communicators[process_set.process_set_id]
    except (AttributeError, KeyError):
        pass
    if isinstance(process_set, PrivateSet):
        return process_set.communicator
    if not _communicators:
        raise NotInitializedError
    if getattr(process_set, "process_set_id", None) in _registered:
        raise ValueError(f"rank {_communicators[0].rank()} is not a member of {process_set}")
    raise ValueError(f"the process set {process_set!r} does not exist; see add_process_set")


def watch_communicators(callback: Callable[[ProcessSet, Communicator | None], None]) -> None:
    """It hears of those that exist already, too."""
    on_communicator.append(callback)
    for number, process_set in _registered.items():
        callback(process_set, _communicators.get(number))


def _announce(number: int) -> None:
    for callback in on_communicator:
        callback(_registered[number], _communicators.get(number))


def drain() -> None:
    for callback in on_drain:
        callback()


def exists(process_set: ProcessSet) -> bool:
    return isinstance(process_set, PrivateSet) or process_set.process_set_id in _registered


def ids_and_ranks() -> dict[int, list[int]]:
    return {number: list(each.ranks or ()) for number, each in sorted(_registered.items())}


def registered_set(ranks: list[int]) -> ProcessSet:
    for process_set in _registered.values():
        if process_set.ranks == ranks:
            return process_set
    raise ValueError(f"a process set with the ranks {ranks} does not exist; see add_process_set")


def regrouped() -> None:
    """After a join or a shutdown, what the ranks had agreed on may no longer be the same on all."""
    for callback in on_regroup:
        callback()


def start_process_sets(
    job: Communicator, process_sets: Iterable[ProcessSet] | str | None, comm: Any
) -> None:
    """Registers the global set and `process_sets`. `comm` is what `init` was given."""
    global_process_set.ranks = list(range(job.size()))
    _registered[0], _communicators[0] = global_process_set, job
    _announce(0)
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f'process_sets is {process_sets!r}; give a list, or "dynamic"')
        return
    for process_set in process_sets or ():
        if not isinstance(process_set, ProcessSet):
            raise ValueError(f"process_sets holds {process_set!r}, which is not a ProcessSet")
        if process_set.mpi_comm is None:
            add_process_set(process_set)
        else:
            _add_communicators(process_set, comm)


def stop_process_sets() -> None:
    """Forgets all sets. The job's communicator has shut theirs down."""
    _communicators.clear()
    for number, process_set in _registered.items():
        process_set.process_set_id = None if number else 0
        _announce(number)
    _registered.clear()
    regrouped()


def _ranks_given_by_each(ranks: list[int], purpose: str) -> list[list[int]]:
    job = communicator_of(global_process_set)
    own = np.array(ranks, np.int64).clip(-1, job.size())
    handle = job.allgather(own, None, f"process_set.{purpose}".encode())
    handle.wait()
    parts = np.split(handle.result(0).numpy(own.dtype), np.cumsum(handle.rows_by_rank(0))[:-1])
    return [part.tolist() for part in parts]


def _require_agreement(ranks: list[int], purpose: str) -> None:
    given = _ranks_given_by_each(ranks, purpose)
    for rank, theirs in enumerate(given):
        if theirs != given[0]:
            raise ValueError(
                f"all ranks must {purpose} the same process set, "
                f"but rank 0 gave {given[0]} and rank {rank} gave {theirs}"
            )


def _register(process_set: ProcessSet, ranks: list[int]) -> None:
    job = _communicators[0]
    if not ranks or ranks[0] < 0 or ranks[-1] >= job.size() or len(set(ranks)) < len(ranks):
        raise ValueError(f"a process set has different ranks from 0 to {job.size() - 1}: {ranks}")
    if any(each.ranks == ranks for each in _registered.values()):
        raise ValueError(f"a process set with the ranks {ranks} already exists")
    number = next(free for free in itertools.count(1) if free not in _registered)
    if job.rank() in ranks:
        _communicators[number] = job.subset(ranks)
    process_set.process_set_id, process_set.ranks = number, ranks
    _registered[number] = process_set
    _announce(number)


def _add_communicators(process_set: ProcessSet, comm: Any) -> None:
    """Ranks give different communicators where they split one. Each becomes a set."""
    if not _is_mpi_communicator(comm):
        raise NotImplementedError("a process set from a communicator needs init(comm=COMMUNICATOR)")
    own: list[int] = []
    if process_set.mpi_comm:  # MPI.COMM_NULL is false.
        group = process_set.mpi_comm.Get_group()
        own = sorted(type(group).Translate_ranks(group, range(group.size), comm.Get_group()))
    for ranks in dict.fromkeys(map(tuple, _ranks_given_by_each(own, "add"))):
        if ranks:
            _register(process_set if list(ranks) == own else ProcessSet(ranks), list(ranks))


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set, and returns it. Every rank calls this, whether a member or not."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("give a process set from a communicator to init(process_sets=)")
    ranks = list(process_set.ranks or ())
    _require_agreement(ranks, "add")
    _register(process_set, ranks)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Ends a set, unless it is the global one or not registered. Every rank calls this."""
    number = process_set.process_set_id
    if not number or number not in _registered:
        return False
    drain()
    _require_agreement(list(process_set.ranks or ()), "remove")
    if number in _communicators:
        _communicators.pop(number).shutdown()
        _announce(number)
    _registered.pop(number).process_set_id = process_set.process_set_id = None
    return True
