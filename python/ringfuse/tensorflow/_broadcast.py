"""Gives every rank the root's variables, or its Python object."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Callable

import tensorflow as tf

from .._adapter.buckets import divide
from .._comm import objects
from .._comm.process_sets import ProcessSet, global_process_set
from . import _errors, _primitives
from ._execution import Node
from ._tensors import bytes_of, underlying
from ._tracing import operation_name, unconverted


def _assign_roots(
    variables: Iterable[Any], root_rank: int, name: str | None, process_set: ProcessSet
) -> list[Any]:
    """Returns the new values. A bucket at a time, so that few copies exist at once."""
    variables = list(map(underlying, variables))
    if strangers := [each for each in variables if not isinstance(each, tf.Variable)]:
        raise ValueError(f"expected a list of variables, not of {type(strangers[0]).__name__}")
    values: list[Any] = []
    for bucket in _errors.call_eagerly(lambda: divide(variables, bytes_of, lambda _: None)):
        unique = operation_name(name or "variables", "Broadcast", None, ignore_name_scope=True)
        own = [each.read_value() for each in bucket]
        roots = _primitives.broadcast(Node(unique, process_set), own, root_rank)
        values += [variable.assign(root) for variable, root in zip(bucket, roots)]
    return values


@unconverted
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Assigns the root's values to a list of variables, and returns the values."""
    variables = list(map(underlying, variables))
    if len({hasattr(each, "handle") for each in variables}) > 1:
        raise ValueError("broadcast_ takes resource variables or reference variables, not both")
    assigned = _assign_roots(variables, root_rank, name, process_set)
    return [tf.convert_to_tensor(each) for each in assigned]


@unconverted
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Assigns the root's values to `variables`. In a graph it returns the op that does so."""
    assigned = _assign_roots(variables, root_rank, None, process_set)
    return None if tf.executing_eagerly() else tf.group(*assigned)


def broadcast_global_variables(root_rank: int) -> Any:
    """The op that broadcasts the global variables of a v1 graph."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "broadcast_global_variables() needs a v1 graph, since eager execution keeps no list of "
            "variables. Use broadcast_variables(model.variables, root_rank)."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts the global variables once a v1 session has initialised or restored them."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank, self.device = root_rank, device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with tf.device(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


@unconverted
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's object. It runs at once, so it needs no session."""
    return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object` as a function of the object alone."""
    return functools.partial(
        broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


@unconverted
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Returns every rank's object, in rank order. It runs at once, so it needs no session."""
    return objects.allgather_object(obj, name, process_set)
