"""What a job keeps across a change of its ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._comm import elastic_client
from .._comm.objects import broadcast_object
from .._comm.reduce_ops import Max
from .._comm.reductions import allreduce_
from .._comm.world import communicator, rank
from .._launch.rank_client import ADDED, REMOVED
from ._snapshot import Snapshot, load


class HostsUpdatedInterrupt(RuntimeError):
    """Raised on all ranks at once, when ranks are to come or to go."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


def confirm_gpu_work() -> None:
    """Before a save: returns once every rank's GPU has finished its collectives. All ranks call it.

    The host runs ahead of its GPU, and an aborted kernel leaves wrong values, on its peers too.
    """
    communicator().finish_gpu_work()
    allreduce_(np.zeros(1, np.int8), name="elastic.confirm", op=Max)


def _compare(heard: int, unsaved: bool = False) -> list[int]:
    changes = np.array([heard & REMOVED, heard & ADDED, unsaved], np.int8)
    return list(allreduce_(changes, name="elastic.commit", op=Max).tolist())


class State:
    """A subclass gives `save`, `restore` and `sync`, and perhaps `reset`."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = rank,
    ) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._hosts_updated = 0

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run on the surviving ranks after each change, before `sync`."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Calls `reset`, and then the callbacks."""
        self._hosts_updated = 0
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Has the next check interrupt. The launcher's news needs no such call."""
        self._hosts_updated |= int(update_res)

    def commit(self) -> None:
        """Saves, and checks for new hosts. Once it returns on any rank, all ranks have saved."""
        if communicator().finish_gpu_work():  # As `confirm_gpu_work`, but free without a GPU.
            _compare(0, unsaved=True)
        self.save()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Every rank calls it. Raises `HostsUpdatedInterrupt` if any has heard of a change."""
        heard, self._hosts_updated = self._hosts_updated | elastic_client.hosts_updated(), 0
        unsaved = 1
        while unsaved:
            removed, added, unsaved = _compare(heard)
        if removed or added:
            confirm_gpu_work()
            raise HostsUpdatedInterrupt(skip_sync=not added)

    def save(self) -> None:
        """Keeps a copy in this process's memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0. It must not change the copy until it has all."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapts to a new rank and size."""


class ObjectState(State):
    """Its keywords become attributes, which a save copies."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        if taken := [name for name in kwargs if hasattr(State, name)]:
            raise ValueError(f"a state cannot keep `{taken[0]}`, which is one of its methods")
        self._names = list(kwargs)
        self._assign(kwargs)
        ObjectState.save(self)

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _live_objects(self) -> list[Any]:
        """What a subclass restores in place, and the values may refer to. The same on all ranks."""
        return []

    def _snapshot(self, travels: bool = False) -> Snapshot:
        values = {name: getattr(self, name) for name in self._names}
        return Snapshot(values, self._live_objects(), travels)

    def save(self) -> None:
        self._saved_values = self._snapshot()

    def restore(self) -> None:
        self._assign(self._saved_values.values())

    def sync(self) -> None:
        """Subclasses call this last, since it saves."""
        own = self._snapshot(travels=True).data
        if (roots := self._bcast_object(own)) is not own:
            self._assign(load(roots, self._live_objects()))
        confirm_gpu_work()
        self.save()
