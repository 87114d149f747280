"""The collectives whose result or input is one rank's. `collectives.py` explains the forms."""

from __future__ import annotations

from typing import Any

from . import operations
from .operations import ASYNC, BLOCKING, IN_PLACE, NEW
from .process_sets import ProcessSet, global_process_set
from .reduce_ops import Average, resolve_op
from .refusals import keeps_place


@keeps_place("reduce")
def reduce(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the result of an `allreduce` on the root, and None on the other ranks."""
    terms = name, resolve_op(op, None), prescale_factor, postscale_factor, process_set
    return operations.reduce(tensor, NEW, BLOCKING, root_rank, *terms)


@keeps_place("reduce")
def reduce_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """`reduce` in place. Returns `tensor`, which changes only on the root."""
    terms = name, resolve_op(op, None), prescale_factor, postscale_factor, process_set
    return operations.reduce(tensor, IN_PLACE, BLOCKING, root_rank, *terms)


@keeps_place("reduce")
def reduce_async(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `reduce`."""
    terms = name, resolve_op(op, None), prescale_factor, postscale_factor, process_set
    handle: int = operations.reduce(tensor, NEW, ASYNC, root_rank, *terms)
    return handle


@keeps_place("reduce")
def reduce_async_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `reduce` in place."""
    terms = name, resolve_op(op, None), prescale_factor, postscale_factor, process_set
    handle: int = operations.reduce(tensor, IN_PLACE, ASYNC, root_rank, *terms)
    return handle


@keeps_place("gather")
def gather(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> Any:
    """Returns the result of an `allgather` on the root, and None on the other ranks."""
    return operations.gather(tensor, BLOCKING, root_rank, name, process_set, out)


@keeps_place("gather")
def gather_async(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> int:
    """Starts a `gather`."""
    handle: int = operations.gather(tensor, ASYNC, root_rank, name, process_set, out)
    return handle


@keeps_place("scatter")
def scatter(
    tensor: Any,
    root_rank: int,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> Any:
    """Returns this rank's rows of the root's tensor: `splits[r]` for rank r, or equal shares.

    On the other ranks `tensor` only gives the dtype and the shape of a row.
    """
    return operations.scatter(tensor, BLOCKING, root_rank, splits, name, process_set, out)


@keeps_place("scatter")
def scatter_async(
    tensor: Any,
    root_rank: int,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> int:
    """Starts a `scatter`."""
    handle: int = operations.scatter(tensor, ASYNC, root_rank, splits, name, process_set, out)
    return handle
