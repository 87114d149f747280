"""The collectives, on NumPy arrays and any array with `__dlpack__`, with Horovod's signatures.

A trailing underscore means in place. An `_async` form returns a handle for `poll` and
`synchronize`; until then its tensor must not be changed, nor read if it is in place.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, TypeVar

from ._arrays import as_array, output_for
from ._compression import Compression, Compressor, compress
from ._handles import conclude
from ._names import encode_name
from ._process_sets import ProcessSet, communicator_of, global_process_set
from ._reduce_ops import resolve_op

Tensor = TypeVar("Tensor")

_NEW, _IN_PLACE = False, True
_ASYNC, _BLOCKING = False, True


def _allreduce(
    tensor: Any,
    in_place: bool,
    blocking: bool,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Any:
    handle, result = communicator_of(process_set).allreduce(
        tensor, in_place, blocking, encode_name(name), op, float(prescale), float(postscale)
    )
    return conclude(handle, lambda: output_for(tensor, result))


def _grouped_allreduce(
    tensors: list[Any],
    in_place: bool,
    blocking: bool,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Any:
    handle, results = communicator_of(process_set).grouped_allreduce(
        tensors, in_place, blocking, encode_name(name), op, float(prescale), float(postscale)
    )
    return conclude(handle, lambda: tuple(map(output_for, tensors, results)))


def _broadcast(
    tensor: Any,
    in_place: bool,
    blocking: bool,
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
) -> Any:
    if abs(operator.index(root_rank)) >= 1 << 31:
        raise ValueError(f"invalid root rank {root_rank}")
    handle, result = communicator_of(process_set).broadcast(
        tensor, in_place, blocking, encode_name(name), operator.index(root_rank)
    )
    return conclude(handle, lambda: output_for(tensor, result))


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns `postscale_factor * op(prescale_factor * tensor)` over all ranks.

    `op` is Average unless given. Ranks pair their operations by `name`, or else by order.
    """
    op = resolve_op(op, average)
    tensor, context = compress(compression, tensor)
    reduced = _allreduce(
        tensor, _NEW, _BLOCKING, name, op, prescale_factor, postscale_factor, process_set
    )
    return compression.decompress(reduced, context)


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`allreduce` in place. Returns `tensor`."""
    op = resolve_op(op, average)
    _allreduce(
        tensor, _IN_PLACE, _BLOCKING, name, op, prescale_factor, postscale_factor, process_set
    )
    return tensor


def allreduce_async(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an `allreduce`."""
    op = resolve_op(op, average)
    handle: int = _allreduce(
        as_array(tensor), _NEW, _ASYNC, name, op, prescale_factor, postscale_factor, process_set
    )
    return handle


def allreduce_async_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an `allreduce` in place."""
    op = resolve_op(op, average)
    handle: int = _allreduce(
        tensor, _IN_PLACE, _ASYNC, name, op, prescale_factor, postscale_factor, process_set
    )
    return handle


def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`allreduce` of many tensors as one operation. They may differ in dtype."""
    op = resolve_op(op, average)
    packed = [compress(compression, tensor) for tensor in tensors]
    arrays = [array for array, _ in packed]
    reduced = _grouped_allreduce(
        arrays, _NEW, _BLOCKING, name, op, prescale_factor, postscale_factor, process_set
    )
    return [compression.decompress(array, context) for array, (_, context) in zip(reduced, packed)]


def grouped_allreduce_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    """`grouped_allreduce` in place. Returns the tensors."""
    op = resolve_op(op, average)
    arrays = list(tensors)
    _grouped_allreduce(
        arrays, _IN_PLACE, _BLOCKING, name, op, prescale_factor, postscale_factor, process_set
    )
    return tuple(arrays)


def grouped_allreduce_async(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `grouped_allreduce`, whose output is a tuple."""
    op = resolve_op(op, average)
    arrays = list(map(as_array, tensors))
    handle: int = _grouped_allreduce(
        arrays, _NEW, _ASYNC, name, op, prescale_factor, postscale_factor, process_set
    )
    return handle


def grouped_allreduce_async_(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `grouped_allreduce` in place."""
    op = resolve_op(op, average)
    handle: int = _grouped_allreduce(
        list(tensors), _IN_PLACE, _ASYNC, name, op, prescale_factor, postscale_factor, process_set
    )
    return handle


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns a copy of the root's tensor. All ranks pass the same shape and dtype."""
    return _broadcast(as_array(tensor), _NEW, _BLOCKING, root_rank, name, process_set)


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast` in place. Returns `tensor`."""
    _broadcast(tensor, _IN_PLACE, _BLOCKING, root_rank, name, process_set)
    return tensor


def broadcast_async(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast`."""
    handle: int = _broadcast(as_array(tensor), _NEW, _ASYNC, root_rank, name, process_set)
    return handle


def broadcast_async_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast` in place."""
    handle: int = _broadcast(tensor, _IN_PLACE, _ASYNC, root_rank, name, process_set)
    return handle


def allgather(
    tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Joins all ranks' tensors along their first dimension, whose length may differ."""
    tensor = as_array(tensor)
    return output_for(tensor, communicator_of(process_set).allgather(tensor, encode_name(name)))


def allgather_async(
    tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts an `allgather`."""
    tensor = as_array(tensor)
    started = communicator_of(process_set).allgather_async(tensor, encode_name(name))
    handle: int = conclude(started, lambda: output_for(tensor, started.result()))
    return handle


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every rank has called it."""
    communicator_of(process_set).barrier()
