"""The collectives, with the signatures of `horovod.tensorflow`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from .._adapter.gradients import Reduction, check_sums
from .._comm.compression import Compression, Compressor
from .._comm.process_sets import ProcessSet, global_process_set
from .._comm.reduce_ops import Average, resolve_op
from .._comm.refusals import Arguments, Place, keeps_place, place_of
from . import _primitives, _sparse
from ._execution import Node
from ._provenance import note_allreduce
from ._sparse import is_sparse
from ._tensors import placed
from ._tracing import operation_name, unconverted

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _keeps_place(kind: str) -> Callable[[_Function], _Function]:
    def locate(given: Arguments) -> Place | None:
        if not tf.executing_eagerly():  # A trace that fails has called nothing.
            return None
        tensors = given.get("tensors", [given.get("tensor")])
        listed = tensors if isinstance(tensors, Sequence) else ()
        if kind == "allreduce" and any(map(is_sparse, listed)):
            name = given.get("name") and f"{given['name']}.sparse"
            return place_of("grouped_allgather", given)._replace(name=name)
        return place_of(kind if len(listed) == 1 else f"grouped_{kind}", given)

    return keeps_place(locate)


def _dense(tensors: Iterable[Any]) -> list[Any]:
    return [tf.convert_to_tensor(tensor) for tensor in tensors]


def _node(
    kind: str, tensors: list[Any], name: str | None, ignore_scope: bool, process_set: ProcessSet
) -> Node:
    kind = kind if len(tensors) == 1 else f"Grouped{kind}"
    return Node(operation_name(name, kind, tensors[0], ignore_scope), process_set)


def _allreduce(
    tensors: list[Any],
    devices: tuple[str, str],
    reduction: Reduction,
    name: str | None,
    ignore_name_scope: bool,
) -> list[Any]:
    slices = list(filter(is_sparse, tensors))
    dense = _dense(tensor for tensor in tensors if not is_sparse(tensor))
    if slices:
        check_sums(reduction.op, "an allreduce of IndexedSlices", NotImplementedError)
        if (reduction.prescale, reduction.postscale) != (1, 1):
            raise NotImplementedError("an allreduce of IndexedSlices takes no scale factors")
        values = _dense(each.values for each in slices)
        sparse_name = name and f"{name}.sparse"
        node = _node("Allgather", values, sparse_name, ignore_name_scope, reduction.process_set)
        with tf.device(devices[1]):
            slices = _sparse.allreduce(node, slices, reduction.op)
    if dense:
        node = _node("Allreduce", dense, name, ignore_name_scope, reduction.process_set)
        with tf.device(devices[0]):
            dense = _primitives.allreduce(node, placed(dense, devices[0]), reduction)
    sources = iter(dense), iter(slices)
    outputs = [next(sources[is_sparse(tensor)]) for tensor in tensors]
    for tensor, output in zip(tensors, outputs):
        note_allreduce(tensor, output)
    return outputs


@unconverted
@_keeps_place("allreduce")
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Returns `postscale_factor * op(prescale_factor * tensor)` over all ranks.

    `IndexedSlices` stay sparse. The gradient is the derivative of the sum of the ranks' losses.
    """
    op = resolve_op(op, average)
    reduction = Reduction(op, prescale_factor, postscale_factor, compression, process_set)
    devices = device_dense, device_sparse
    return _allreduce([tensor], devices, reduction, name, ignore_name_scope)[0]


@unconverted
@_keeps_place("allreduce")
def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of many tensors as one operation. Dense and sparse ones may mix."""
    op = resolve_op(op, average)
    reduction = Reduction(op, prescale_factor, postscale_factor, compression, process_set)
    devices = device_dense, device_sparse
    return _allreduce(list(tensors), devices, reduction, name, ignore_name_scope)


@unconverted
@_keeps_place("allgather")
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Joins all ranks' tensors along their first dimension, whose length may differ.

    Its gradient is this rank's rows of the ranks' average gradient.
    """
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


@unconverted
@_keeps_place("allgather")
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`allgather` of many tensors as one operation."""
    if not (dense := _dense(tensors)):
        return []
    return _primitives.allgather(
        _node("Allgather", dense, name, ignore_name_scope, process_set), dense
    )


@unconverted
@_keeps_place("broadcast")
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's tensor.

    Its gradient is the ranks' average gradient on the root, and zero elsewhere.
    """
    dense = _dense([tensor])
    node = _node("Broadcast", dense, name, ignore_name_scope, process_set)
    return _primitives.broadcast(node, dense, root_rank)[0]


@unconverted
@_keeps_place("alltoall")
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to rank r. With `splits`, also returns how many came from each rank.

    Gradients go back the way that their rows came.
    """
    dense = _dense([tensor])
    node = _node("Alltoall", dense, name, ignore_name_scope, process_set)
    if splits is None:
        return _primitives.alltoall(node, dense[0], None)[0]
    return _primitives.alltoall(node, dense[0], tf.convert_to_tensor(splits))


def _reducescatter(
    tensors: Iterable[Any], device: str, reduction: Reduction, name: str | None, ignore_scope: bool
) -> list[Any]:
    if not (dense := _dense(tensors)):
        return []
    node = _node("Reducescatter", dense, name, ignore_scope, reduction.process_set)
    with tf.device(device):
        return _primitives.reducescatter(node, placed(dense, device), reduction)


@unconverted
@_keeps_place("reducescatter")
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Returns this rank's rows of the allreduce. Low ranks get the spare rows.

    For Sum and Average its gradient is Horovod's, which is the derivative times the ranks' number.
    """
    op = resolve_op(op, None)
    reduction = Reduction(op, prescale_factor, postscale_factor, compression, process_set)
    return _reducescatter([tensor], device_dense, reduction, name, ignore_name_scope)[0]


@unconverted
@_keeps_place("reducescatter")
def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """`reducescatter` of many tensors as one operation."""
    op = resolve_op(op, None)
    reduction = Reduction(op, prescale_factor, postscale_factor, compression, process_set)
    return _reducescatter(tensors, device_dense, reduction, None, False)
