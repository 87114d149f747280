"""Runs a collective eagerly, or as nodes of a graph that never block an executor on a peer.

In a graph, one `py_function` submits the operation, and works on it for a moment. That is usually
enough. Otherwise a watcher thread takes over, and the graph waits in a `MutexLock`, which has a
thread of its own, and which unlike a queue can be released from outside a v1 session.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Callable

import tensorflow as tf

from .._adapter.gradients import check_registered
from .._capture.graphs import unorder
from .._comm.arrays import library_of
from .._comm.completions import end_within, is_watching, when_ended
from .._comm.handles import synchronize
from .._comm.operations import Contents
from .._comm.process_sets import ProcessSet, communicator_of, on_reset
from .._comm.world import is_initialized
from . import _errors, _ordering
from ._xla import refuse_xla

LINGER_MICROSECONDS = 2000
# The peers come to an operation that is in order with no help from this rank. The slow way would
# make the rank that came first the last to go on.
_LINGERS_IN_ORDER = 25

_FINISHED = 0  # In place of a ticket.
_tickets = itertools.count(1)
_unfinished: dict[int, Future[list[Any]]] = {}
on_reset.append(_unfinished.clear)  # A graph that failed has not redeemed all its tickets.


@dataclass(frozen=True)
class Node:
    """How a collective is placed in a graph, and among the ranks."""

    name: str | None
    process_set: ProcessSet
    overlaps: bool = False  # Whether the graph has work to do meanwhile, so that lingering costs.
    may_capture: bool = True  # A SavedModel, and the gradient of a loop or a branch, forbid it.
    contents: Contents = ()


# Submits eager tensors, and returns the handles. Each gives a tensor or a sequence of them.
Start = Callable[[Sequence[Any]], list[int]]


def execute(node: Node, start: Start, tensors: list[Any], specs: Callable[[], list[Any]]) -> Any:
    """The outputs as a flat list. `specs` gives their `TensorSpec`s, which only a graph needs."""
    if is_initialized():  # A v1 graph may be built first.
        check_registered(node.process_set)
    if not tf.executing_eagerly():
        return _add_to_graph(node, start, tensors, specs())
    return _errors.call_eagerly(lambda: _collect(start(tensors)))


def _collect(handles: list[int]) -> list[Any]:
    outputs: list[Any] = []
    errors = []
    for handle in handles:
        try:
            output = synchronize(handle)
            outputs += output if isinstance(output, (list, tuple)) else [output]
        except Exception as error:  # The others are still waited for, so that names come free.
            errors.append(error)
    if errors:
        raise errors[0]
    return outputs


def _add_to_graph(node: Node, start: Start, tensors: list[Any], specs: list[Any]) -> list[Any]:
    refuse_xla()
    dtypes = [tf.uint8 if _lacks_kernels(spec.dtype) else spec.dtype for spec in specs]
    in_order = not node.overlaps and _ordering.may_keep_order(tensors)
    function = functools.partial(_submit, node, start, in_order, dtypes)
    key = f"ringfuse.{getattr(node.process_set, 'process_set_id', None)}.{node.name}"
    # XLA would make a cluster of each small node, which costs far more than the node.
    with tf.name_scope("ringfuse"), tf.xla.experimental.jit_scope(compile_ops=False):
        with tf.control_dependencies(_ordering.take_turn(key) if node.may_capture else []):
            ticket, *finished = _ordering.submit(
                lambda: _ordering.call_unordered(function, tensors, [tf.int64, *dtypes]), in_order
            )
        ticket.set_shape([])
        outputs = tf.nest.flatten(
            tf.cond(
                tf.equal(ticket, _FINISHED), lambda: finished, lambda: _wait(ticket, key, dtypes)
            )
        )
        unorder(outputs[0].op.inputs[0].op)  # The `If`, behind an `Identity`.
        if node.may_capture:
            with tf.control_dependencies(outputs[:1]):
                _ordering.take_turn(key)
    return list(map(_as_specified, outputs, specs))


@functools.cache
def _lacks_kernels(dtype: Any) -> bool:
    """TensorFlow's `cond` takes no float8, int4 or the like, so those pass it as bytes."""
    return hasattr(tf.dtypes.experimental, dtype.name)


def _collect_for_graph(handles: list[int]) -> list[Any]:
    return [
        library_of(each).as_integers(each) if _lacks_kernels(each.dtype) else each
        for each in _collect(handles)
    ]


def _as_specified(output: Any, spec: Any) -> Any:
    if _lacks_kernels(spec.dtype):
        [output] = _ordering.call_unordered(
            lambda raw: [library_of(raw).from_integers(raw, spec.dtype)], [output], [spec.dtype]
        )
    output.set_shape(spec.shape)
    return output


@functools.cache
def _nothing(dtype: Any) -> Any:
    return tf.zeros([0], dtype)


@functools.cache
def _no_ticket() -> Any:
    return tf.constant(_FINISHED, tf.int64)


def _submit(
    node: Node, start: Start, in_order: bool, dtypes: list[Any], *tensors: Any
) -> list[Any]:
    try:
        communicator, handles = communicator_of(node.process_set), start(tensors)
        # With others in flight, the peers may well have started on those, and not on this.
        is_alone = not (node.overlaps or is_watching(communicator))
        lingers = _LINGERS_IN_ORDER if in_order else 1 if is_alone else 0
        if end_within(communicator, handles, lingers * LINGER_MICROSECONDS):
            return [_no_ticket(), *_collect_for_graph(handles)]
        future = when_ended(communicator, handles, lambda: _collect_for_graph(handles))
    except Exception as error:
        future = Future()
        future.set_exception(error)
    ticket = next(_tickets)
    _unfinished[ticket] = future
    return [ticket, *map(_nothing, dtypes)]


def _wait(ticket: Any, key: str, dtypes: list[Any]) -> list[Any]:
    with tf.device("/CPU:0"):
        mutex = tf.raw_ops.MutexV2(shared_name=key)
        held = tf.py_function(_hold, [ticket, tf.raw_ops.MutexLock(mutex=mutex)], tf.int64)
        with tf.control_dependencies([held]):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=tf.raw_ops.MutexLock(mutex=mutex))
        with tf.control_dependencies([released]):
            path = tf.numpy_function(_verdict, [ticket], tf.string)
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
