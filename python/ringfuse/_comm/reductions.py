"""The collectives that reduce, with Horovod's signatures. `collectives.py` explains the forms."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from .. import _core
from . import operations
from .arrays import HasLazySign
from .compression import Compression, Compressor, all_compressed, compressed, wire_of
from .operations import ASYNC, BLOCKING, IN_PLACE, NEW, export_in_place, watchers
from .process_sets import ProcessSet, communicator_of, global_process_set
from .reduce_ops import Average, Sum, resolve_op
from .refusals import keeps_place

Tensor = TypeVar("Tensor")
_USUAL_OPS = (None, Sum, Average)


@keeps_place("allreduce")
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
    terms = name, resolve_op(op, average), prescale_factor, postscale_factor, process_set
    if compression is Compression.none:  # The usual case, with two calls less.
        return operations.allreduce(tensor, NEW, BLOCKING, *terms)
    return compressed(
        compression, tensor, lambda x, wire: operations.allreduce(x, NEW, BLOCKING, *terms, wire)
    )


@keeps_place("allreduce")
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
    # The usual case, with two calls less. They are a tenth of a small allreduce.
    if average is None and op in _USUAL_OPS and not watchers:
        options = name, op or Average, prescale_factor, postscale_factor, 0, False
        try:
            _core.allreduce(
                communicator_of(process_set), tensor, True, True, options, tensor, export_in_place
            )
            return tensor
        except HasLazySign:
            pass
    op = resolve_op(op, average)
    operations.allreduce(
        tensor, IN_PLACE, BLOCKING, name, op, prescale_factor, postscale_factor, process_set
    )
    return tensor


@keeps_place("allreduce")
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
    handle: int = operations.allreduce(
        tensor, NEW, ASYNC, name, op, prescale_factor, postscale_factor, process_set
    )
    return handle


@keeps_place("allreduce")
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
    if average is None and op in _USUAL_OPS and not watchers:  # As in `allreduce_`.
        options = name, op or Average, prescale_factor, postscale_factor, 0, False
        try:
            handle: int = _core.allreduce(
                communicator_of(process_set), tensor, True, ASYNC, options, tensor, export_in_place
            )
            return handle
        except HasLazySign:
            pass
    op = resolve_op(op, average)
    number: int = operations.allreduce(
        tensor, IN_PLACE, ASYNC, name, op, prescale_factor, postscale_factor, process_set
    )
    return number


@keeps_place("grouped_allreduce")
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
    terms = name, resolve_op(op, average), prescale_factor, postscale_factor, process_set
    return all_compressed(
        compression,
        tensors,
        lambda xs, wire: operations.grouped_allreduce(xs, NEW, BLOCKING, *terms, wire),
    )


@keeps_place("grouped_allreduce")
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
    operations.grouped_allreduce(
        arrays, IN_PLACE, BLOCKING, name, op, prescale_factor, postscale_factor, process_set
    )
    return tuple(arrays)


@keeps_place("grouped_allreduce")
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
    arrays = list(tensors)
    handle: int = operations.grouped_allreduce(
        arrays, NEW, ASYNC, name, op, prescale_factor, postscale_factor, process_set
    )
    return handle


@keeps_place("grouped_allreduce")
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
    handle: int = operations.grouped_allreduce(
        list(tensors), IN_PLACE, ASYNC, name, op, prescale_factor, postscale_factor, process_set
    )
    return handle


@keeps_place("reducescatter")
def reducescatter(
    tensor: Any,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Any = None,
) -> Any:
    """Returns this rank's share of the rows of an `allreduce`. Low ranks get the spare rows."""
    terms = name, resolve_op(op, None), prescale_factor, postscale_factor, process_set
    if out is not None and wire_of(compression) is None:
        raise ValueError("out takes only Ringfuse's own kinds of compression")
    return compressed(
        compression,
        tensor,
        lambda x, wire: operations.reducescatter(x, BLOCKING, *terms, wire, out),
    )


@keeps_place("reducescatter")
def reducescatter_async(
    tensor: Any,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Any = None,
) -> int:
    """Starts a `reducescatter`."""
    terms = name, resolve_op(op, None), prescale_factor, postscale_factor, process_set
    handle: int = operations.reducescatter(tensor, ASYNC, *terms, 0, out)
    return handle


@keeps_place("grouped_reducescatter")
def grouped_reducescatter(
    tensors: Iterable[Any],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """`reducescatter` of many tensors as one operation."""
    terms = name, resolve_op(op, None), prescale_factor, postscale_factor, process_set
    return all_compressed(
        compression,
        tensors,
        lambda xs, wire: operations.grouped_reducescatter(xs, BLOCKING, *terms, wire),
    )


@keeps_place("grouped_reducescatter")
def grouped_reducescatter_async(
    tensors: Iterable[Any],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts a `grouped_reducescatter`, whose output is a list."""
    terms = name, resolve_op(op, None), prescale_factor, postscale_factor, process_set
    handle: int = operations.grouped_reducescatter(list(tensors), ASYNC, *terms)
    return handle
