"""Collectives on Python objects, which travel pickled."""

from __future__ import annotations

import pickle
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from .._core import RingfuseError
from .collectives import allgather, broadcast, broadcast_
from .process_sets import ProcessSet, communicator_of, global_process_set

Value = TypeVar("Value")


def _pickle(obj: object) -> tuple[NDArray[np.uint8], Exception | None]:
    """No bytes stand for a failure: the rank still takes part, so that the others do not wait."""
    try:
        return np.frombuffer(bytearray(cloudpickle.dumps(obj)), np.uint8), None
    except Exception as error:
        return np.empty(0, np.uint8), error


def _unpickle(data: NDArray[np.uint8], sender: int) -> Any:
    if data.size == 0:
        raise RingfuseError(f"rank {sender} could not pickle its object")
    return pickle.loads(data.data)


def _part(name: str | None, suffix: str) -> str | None:
    return None if name is None else f"{name}.{suffix}"


def broadcast_object(
    obj: Value,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Value:
    """Returns the root's object on every rank. What the others pass is ignored."""
    is_root = communicator_of(global_process_set).rank() == root_rank
    data, error = _pickle(obj if is_root else None)
    size = broadcast(data.size, root_rank, _part(name, "sz"), process_set)
    if not is_root:
        data = np.empty(size, np.uint8)
    broadcast_(data, root_rank, _part(name, "t"), process_set)
    if error is not None:
        raise error
    return obj if is_root else _unpickle(data, root_rank)


def allgather_object(
    obj: Value, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Value]:
    """Returns every rank's object, in rank order."""
    data, error = _pickle(obj)
    sizes = allgather([data.size], _part(name, "sz"), process_set)
    joined = allgather(data, _part(name, "t"), process_set)
    if error is not None:
        raise error
    parts = np.split(joined, np.cumsum(sizes)[:-1])
    return [_unpickle(part, sender) for sender, part in zip(process_set.ranks or (), parts)]
