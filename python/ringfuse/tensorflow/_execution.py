"""Runs a collective eagerly, or as nodes of a graph that never hold up an executor's thread.

In a graph, one `py_function` submits the operation, and works on it for a moment. That is usually
enough. Otherwise a watcher thread takes over, and the graph waits in a `MutexLock`, which needs no
thread, and which unlike a queue can be released from outside a v1 session.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Callable

import tensorflow as tf

from .._completions import end_within, when_ended
from .._handles import synchronize
from .._process_sets import ProcessSet, communicator_of
from . import _errors
from ._xla import refuse_xla

LINGER_MICROSECONDS = 2000

_FINISHED = 0  # In place of a ticket.
_tickets = itertools.count(1)
_unfinished: dict[int, Future[list[Any]]] = {}


@dataclass(frozen=True)
class Node:
    """How a collective is placed in a graph, and among the ranks."""

    name: str | None
    process_set: ProcessSet
    overlaps: bool = False  # Whether the graph has work to do meanwhile, so that lingering costs.
    exportable: bool = False  # Whether it may go into a SavedModel, which forbids captures.


# Submits eager tensors, and returns the handles. Each gives a tensor or a sequence of them.
Start = Callable[[Sequence[Any]], list[int]]


def execute(node: Node, start: Start, tensors: list[Any], specs: Callable[[], list[Any]]) -> Any:
    """The outputs as a flat list. `specs` gives their `TensorSpec`s, which only a graph needs."""
    if not tf.executing_eagerly():
        return _add_to_graph(node, start, tensors, specs())
    return _errors.call_eagerly(lambda: _collect(start(tensors)))


def _collect(handles: list[int]) -> list[Any]:
    outputs: list[Any] = []
    with contextlib.ExitStack() as all_of_them:  # Even if one fails, so that names come free.
        for handle in reversed(handles):
            all_of_them.callback(lambda handle: outputs.append(synchronize(handle)), handle)
    return [t for output in outputs for t in ([output] if tf.is_tensor(output) else output)]


def _add_to_graph(node: Node, start: Start, tensors: list[Any], specs: list[Any]) -> list[Any]:
    refuse_xla()
    dtypes = [spec.dtype for spec in specs]
    with tf.name_scope("ringfuse"):
        mutex = _mutex_of(node)
        # Nodes that share a resource keep their order, so two calls never use one name at once.
        with tf.control_dependencies([tf.identity(mutex), *_earlier_join()]):
            submit = functools.partial(_submit, node, start, dtypes)
            ticket, *outputs = call_unordered(submit, tensors, [tf.int64, *dtypes])
        ticket.set_shape([])
        outputs = tf.cond(
            tf.equal(ticket, _FINISHED),
            lambda: outputs,
            lambda: _wait(ticket, mutex, dtypes),
        )
    outputs = tf.nest.flatten(outputs)
    for output, spec in zip(outputs, specs):
        output.set_shape(spec.shape)
    return list(outputs)


def call_unordered(function: Callable[..., Any], tensors: list[Any], dtypes: list[Any]) -> Any:
    """A `py_function` outside the program order that `tf.function` gives to stateful nodes.

    In that order a submission could wait for a result that needs it on another rank.
    """
    outputs = tf.py_function(function, tensors, dtypes)
    ordering = tf.compat.v1.get_default_graph().experimental_acd_manager
    if ordering is not None:
        ordering.run_independently(outputs[0].op)
    return outputs


def _new_mutex(name: str) -> Any:
    with tf.device("/CPU:0"):
        return tf.raw_ops.MutexV2(shared_name=name)


@functools.cache
def _eager_mutex(name: str) -> Any:
    with tf.init_scope():
        return _new_mutex(name)


def _mutex_of(node: Node) -> Any:
    name = f"ringfuse.{getattr(node.process_set, 'process_set_id', None)}.{node.name}"
    if tf.compat.v1.executing_eagerly_outside_functions() and not node.exportable:
        return _eager_mutex(name)
    return _new_mutex(name)


def _earlier_join() -> list[Any]:
    return list(getattr(tf.compat.v1.get_default_graph(), "_ringfuse_join", ()))


def after_everything(build: Callable[[], Any]) -> Any:
    """Puts a join after a function's work so far, and before its later collectives."""
    if not tf.inside_function():
        return build()
    graph = tf.compat.v1.get_default_graph()
    with tf.control_dependencies([op for op in graph.get_operations() if op.op_def.is_stateful]):
        result = build()
    graph._ringfuse_join = [result]
    return result


@functools.cache
def _nothing(dtype: Any) -> Any:
    return tf.zeros([0], dtype)


@functools.cache
def _no_ticket() -> Any:
    return tf.constant(_FINISHED, tf.int64)


def _submit(node: Node, start: Start, dtypes: list[Any], *tensors: Any) -> list[Any]:
    try:
        communicator, handles = communicator_of(node.process_set), start(tensors)
        if end_within(communicator, handles, 0 if node.overlaps else LINGER_MICROSECONDS):
            return [_no_ticket(), *_collect(handles)]
        future = when_ended(communicator, handles, lambda: _collect(handles))
    except Exception as error:
        future = Future()
        future.set_exception(error)
    ticket = next(_tickets)
    _unfinished[ticket] = future
    return [ticket, *map(_nothing, dtypes)]


def _wait(ticket: Any, mutex: Any, dtypes: list[Any]) -> list[Any]:
    with tf.device("/CPU:0"):
        held = tf.py_function(_hold, [ticket, tf.raw_ops.MutexLock(mutex=mutex)], tf.int64)
        with tf.control_dependencies([held]):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=tf.raw_ops.MutexLock(mutex=mutex))
        with tf.control_dependencies([released]):
            path = tf.py_function(_verdict, [ticket], tf.string)
        checked = _errors.raise_from_path(path)
    with tf.control_dependencies([checked]):
        return list(tf.py_function(_redeem, [ticket], dtypes))


def _hold(ticket: Any, lock: Any) -> Any:
    """The mutex stays locked for as long as anything refers to `lock`."""
    held = [lock]
    _unfinished[int(ticket)].add_done_callback(lambda _: held.clear())
    return ticket


def _verdict(ticket: Any) -> str:
    error = _unfinished[int(ticket)].exception()
    if not isinstance(error, Exception):
        return _errors.NO_ERROR
    del _unfinished[int(ticket)]
    return _errors.as_path(error)


def _redeem(ticket: Any) -> list[Any]:
    return _unfinished.pop(int(ticket)).result()
