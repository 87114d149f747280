"""Decides what a collective in a `tf.function` waits for, besides its inputs.

The program order that stateful nodes get could deadlock: a submission might wait for a result that
needs it on another rank. With no order at all, each rank's executor picks its own, and every
operation takes the slow way. So only submissions that can wait for no result are kept in order.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, Callable

import tensorflow as tf

from .._capture.graphs import unorder
from ._tensors import bytes_of
from ._variables import zeros

_LARGEST_IN_ORDER = 1 << 20  # Bytes. A larger tensor gains more from starting early.


@dataclass
class _History:
    """Of one function's collectives so far."""

    before_first: set[Any]  # The nodes that are older than all of them.
    last_in_order: list[Any] = field(default_factory=list)
    last_join: list[Any] = field(default_factory=list)


def _history() -> _History:
    graph = tf.compat.v1.get_default_graph()
    if not hasattr(graph, "_ringfuse_history"):
        graph._ringfuse_history = _History(set(graph.get_operations()))
    history: _History = graph._ringfuse_history
    return history


def call_unordered(function: Callable[..., Any], tensors: list[Any], dtypes: list[Any]) -> Any:
    outputs = tf.py_function(function, tensors, dtypes)
    unorder(outputs[0].op)
    return outputs


@functools.cache
def _turns(key: str) -> Any:
    with tf.device("/CPU:0"):
        return zeros((), tf.int64, "ringfuse_turns")


def take_turn(key: str) -> list[Any]:
    """A node that follows all earlier ones with this key, even from other nested functions.

    One goes before an operation and one after it, so that two calls never use a name at once.
    """
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return []
    return [_turns(key).assign(0, read_value=False)]


def may_keep_order(tensors: list[Any]) -> bool:
    """Whether they are small, and come from no node with effects since the first collective."""
    if not tf.inside_function():  # In a session an order would also run what was not fetched.
        return False
    older = _history().before_first
    if sum(map(bytes_of, tensors)) > _LARGEST_IN_ORDER:
        return False
    # A new node takes on the control dependencies that are in force.
    unseen, seen = [tf.group(*tensors)], set()
    while unseen:
        node = unseen.pop()
        if node not in older and node not in seen:
            if node.op_def.is_stateful:
                return False
            seen.add(node)
            unseen += [*node.control_inputs, *(tensor.op for tensor in node.inputs)]
    return True


def submit(build: Callable[[], list[Any]], in_order: bool) -> list[Any]:
    """Adds the node that submits an operation."""
    if not tf.inside_function():
        return build()
    history = _history()
    with tf.control_dependencies(history.last_join + (history.last_in_order if in_order else [])):
        outputs = build()
    if in_order and not history.last_join:
        history.last_in_order = outputs[:1]
    return outputs


def join(build: Callable[[], Any]) -> Any:
    """Puts a join after a function's work so far, and before its later collectives."""
    if not tf.inside_function():
        return build()
    history, nodes = _history(), tf.compat.v1.get_default_graph().get_operations()
    with tf.control_dependencies([node for node in nodes if node.op_def.is_stateful]):
        result = build()
    history.last_join = [result]
    return result
