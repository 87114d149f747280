"""Collectives on numbers, lists and arrays. They return a tensor of Keras's back end."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

from .._comm.compression import Compression, Compressor
from .._comm.reduce_ops import Average, resolve_op
from .._comm.refusals import keeps_place, place_of
from ._framework import backend

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _keeps_place(title: str) -> Callable[[_Function], _Function]:
    """A trace that fails has called nothing."""
    return keeps_place(lambda given: place_of(title, given) if backend().is_eager() else None)


@_keeps_place("allreduce")
def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Compressor = Compression.none,
) -> Any:
    """Returns `postscale_factor * op(prescale_factor * value)` over all ranks."""
    return backend().collective(
        "allreduce",
        value,
        name=name,
        op=resolve_op(op, average),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        compression=compression,
    )


@_keeps_place("allgather")
def allgather(value: Any, name: str | None = None) -> Any:
    """Joins all ranks' values along their first dimension."""
    return backend().collective("allgather", value, name=name)


@_keeps_place("broadcast")
def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns the root's value."""
    return backend().collective("broadcast", value, root_rank=root_rank, name=name)


@_keeps_place("reducescatter")
def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Returns this rank's rows of the allreduce."""
    return backend().collective("reducescatter", value, name=name, op=op)


def broadcast_global_variables(root_rank: int) -> None:
    """Broadcasts the global variables of a TensorFlow v1 graph, in Keras's session."""
    backend().broadcast_global_variables(root_rank)
