"""The collectives that do not reduce, on any array with `__dlpack__`, with Horovod's signatures.

A trailing underscore means in place. An `_async` form returns a handle for `poll` and
`synchronize`; until then the operation may read its tensor at any time, and write it if in place.
`out` is an array for the result, which is then neither allocated nor copied.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from . import operations
from .operations import ASYNC, BLOCKING, IN_PLACE, NEW
from .process_sets import ProcessSet, communicator_of, global_process_set
from .refusals import keeps_place

Tensor = TypeVar("Tensor")


@keeps_place("broadcast")
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns a copy of the root's tensor. All ranks pass the same shape and dtype."""
    return operations.broadcast(tensor, NEW, BLOCKING, root_rank, name, process_set)


@keeps_place("broadcast")
def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast` in place. Returns `tensor`."""
    operations.broadcast(tensor, IN_PLACE, BLOCKING, root_rank, name, process_set)
    return tensor


@keeps_place("broadcast")
def broadcast_async(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast`."""
    handle: int = operations.broadcast(tensor, NEW, ASYNC, root_rank, name, process_set)
    return handle


@keeps_place("broadcast")
def broadcast_async_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast` in place."""
    handle: int = operations.broadcast(tensor, IN_PLACE, ASYNC, root_rank, name, process_set)
    return handle


@keeps_place("allgather")
def allgather(
    tensor: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> Any:
    """Joins all ranks' tensors along their first dimension, whose length may differ.

    If one rank gives `out`, all do, and their tensors have one shape.
    """
    return operations.allgather(tensor, BLOCKING, name, process_set, out)


@keeps_place("allgather")
def allgather_async(
    tensor: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> int:
    """Starts an `allgather`."""
    handle: int = operations.allgather(tensor, ASYNC, name, process_set, out)
    return handle


@keeps_place("grouped_allgather")
def grouped_allgather(
    tensors: Iterable[Any], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Any, ...]:
    """`allgather` of many tensors as one operation."""
    return tuple(operations.grouped_allgather(list(tensors), BLOCKING, name, process_set))


@keeps_place("grouped_allgather")
def grouped_allgather_async(
    tensors: Iterable[Any], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts a `grouped_allgather`."""
    handle: int = operations.grouped_allgather(list(tensors), ASYNC, name, process_set)
    return handle


@keeps_place("alltoall")
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> Any:
    """Sends `splits[r]` rows to each rank r in turn, and returns the rows that came, in rank order.

    With `splits` it also returns their number from each rank. Without, the shares are equal.
    """
    pair = operations.alltoall(tensor, splits, BLOCKING, name, process_set, out)
    return pair[0] if splits is None else pair


@keeps_place("alltoall")
def alltoall_async(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> int:
    """Starts an `alltoall`, whose output is always the pair."""
    handle: int = operations.alltoall(tensor, splits, ASYNC, name, process_set, out)
    return handle


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every rank has called it."""
    communicator_of(process_set).barrier()
