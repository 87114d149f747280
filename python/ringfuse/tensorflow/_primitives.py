"""The collectives on lists of dense tensors, with Horovod's gradients.

Each gradient calls these same functions, and so can be differentiated again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

from .. import _operations
from .._compression import Compression, all_compressed
from .._gradients import Reduction, reducescatter_gradient_scale
from .._job import rank
from .._names import backward_name
from .._operations import ASYNC, NEW
from .._process_sets import ProcessSet
from .._reduce_ops import Average
from ._execution import Node, Start, execute
from ._tracing import operation_name

Tensors = list[Any]

_EAGER_OP = "RingfuseCollective"
tf.RegisterGradient(_EAGER_OP)(lambda op, *upstream: op.attrs[1](*upstream))


def _differentiable(
    node: Node,
    start: Start,
    tensors: Tensors,
    spec_of: Callable[[Any], Any],
    backward: Callable[[Node, Tensors, Tensors], Tensors],
) -> Tensors:
    """For operations with one output an input. `backward` gets the gradients and their inputs."""

    def forward(inputs: Sequence[Any]) -> Tensors:
        return list(execute(node, start, list(inputs), lambda: list(map(spec_of, tensors))))

    real = [i for i, each in enumerate(tensors) if each.dtype.is_floating or each.dtype.is_complex]
    if not real:
        return forward(tensors)

    def with_gradient(*inputs: Any) -> tuple[Tensors, Callable[..., Tensors]]:
        outputs = forward(inputs)

        def gradient(*upstream: Any) -> Tensors:
            dense = [_dense_or_zeros(upstream[i], outputs[i]) for i in real]
            found = backward(_backward_node(node, dense[0]), dense, [tensors[i] for i in real])
            return list(map(dict(zip(real, found)).get, range(len(tensors))))

        return outputs, gradient

    return _record(with_gradient, tensors)


def _record(with_gradient: Callable[..., tuple[Tensors, Any]], tensors: Tensors) -> Tensors:
    """`custom_gradient`, which eagerly would take five times as long as a small collective."""
    if not tf.executing_eagerly():
        return list(tf.custom_gradient(with_gradient)(*tensors))
    outputs, gradient = with_gradient(*tensors)
    tf.__internal__.record_gradient(_EAGER_OP, tensors, ("gradient", gradient), outputs)
    return outputs


def _dense_or_zeros(gradient: Any, output: Any) -> Any:
    """An output that this rank did not use may have been used on another."""
    return tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)


def _backward_node(node: Node, gradient: Any) -> Node:
    name = backward_name(node.name)
    unique = operation_name(name and name.replace("/", "."), "Gradient", gradient, True)
    return dataclasses.replace(node, name=unique, overlaps=False, may_capture=False, contents=())


def _same(tensor: Any) -> Any:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _any_rows(tensor: Any) -> Any:
    return tf.TensorSpec([None, *tensor.shape[1:]] if tensor.shape.rank else None, tensor.dtype)


def _average_over(process_set: ProcessSet) -> Reduction:
    return Reduction(Average, 1.0, 1.0, Compression.none, process_set)


def allreduce(node: Node, tensors: Tensors, reduction: Reduction, bucket: bool = False) -> Tensors:
    terms = reduction.terms

    def run(node: Node, packed: Tensors, wire: int) -> Tensors:
        repeats = not tf.executing_eagerly() and all(t.shape.is_fully_defined() for t in packed)
        spares: dict[int, Any] | None = {} if repeats else None

        def start(inputs: Sequence[Any]) -> list[int]:
            options = NEW, ASYNC, node.name, *terms, wire, bucket
            if len(inputs) == 1 and not bucket:
                return [_operations.allreduce(inputs[0], *options)]
            return [_operations.grouped_allreduce(list(inputs), *options, spares, node.contents)]

        return _differentiable(node, start, packed, _same, lambda back, g, _: run(back, g, wire))

    return all_compressed(reduction.compression, tensors, lambda x, wire: run(node, x, wire))


def allgather(node: Node, tensors: Tensors, allow_join: bool = False) -> Tensors:
    process_set = node.process_set

    def start(inputs: Sequence[Any]) -> list[int]:
        options = ASYNC, node.name, process_set
        if len(inputs) == 1 and not allow_join:
            return [_operations.allgather(inputs[0], *options)]
        return [_operations.grouped_allgather(list(inputs), *options, allow_join)]

    def backward(back: Node, gradients: Tensors, inputs: Tensors) -> Tensors:
        rows = tf.stack([tf.shape(tensor, tf.int64)[0] for tensor in inputs])
        counting = dataclasses.replace(back, name=back.name and f"{back.name}.rows")
        [table] = allgather(counting, [rows[None]])
        first = tf.reduce_sum(table[: process_set.rank()], 0)
        averages = allreduce(back, gradients, _average_over(process_set))
        return [whole[first[i] : first[i] + rows[i]] for i, whole in enumerate(averages)]

    return _differentiable(node, start, tensors, _any_rows, backward)


def broadcast(node: Node, tensors: Tensors, root_rank: int) -> Tensors:
    def start(inputs: Sequence[Any]) -> list[int]:
        names = [node.name]
        if len(inputs) > 1:
            names = [node.name and f"{node.name}.{index}" for index in range(len(inputs))]
        return [
            _operations.broadcast(tensor, NEW, ASYNC, root_rank, name, node.process_set)
            for tensor, name in zip(inputs, names)
        ]

    def backward(back: Node, gradients: Tensors, _: Tensors) -> Tensors:
        averages = allreduce(back, gradients, _average_over(node.process_set))
        # Unlike new zeros, these stay in the graph, so a second derivative reaches every rank.
        return [tf.where(rank() == root_rank, each, tf.zeros_like(each)) for each in averages]

    return _differentiable(node, start, tensors, _same, backward)


def alltoall(node: Node, tensor: Any, splits: Any) -> tuple[Any, Any]:
    """Returns the rows that came, and their number from each rank."""
    extra = [] if splits is None else [splits]

    def start(inputs: Sequence[Any]) -> list[int]:
        counts = inputs[1].numpy() if extra else None
        return [_operations.alltoall(inputs[0], counts, ASYNC, node.name, node.process_set)]

    def forward(rows: Any) -> tuple[Tensors, Callable[..., Any]]:
        specs = _any_rows(tensor), tf.TensorSpec([None], tf.int32)
        output, received = execute(node, start, [rows, *extra], lambda: list(specs))

        def gradient(upstream: Any, _: Any) -> Any:
            upstream = _dense_or_zeros(upstream, output)
            sent = alltoall(_backward_node(node, upstream), upstream, received)[0]
            unsent = tf.zeros_like(tensor[tf.shape(sent)[0] :])
            return [tf.ensure_shape(tf.concat([sent, unsent], 0), tensor.shape)]

        return [output, received], gradient

    output, received = _record(forward, [tensor])
    return output, received


def reducescatter(node: Node, tensors: Tensors, reduction: Reduction) -> Tensors:
    def backward(back: Node, gradients: Tensors, _: Tensors) -> Tensors:
        scale = reducescatter_gradient_scale(*reduction.terms)
        return allgather(back, gradients if scale == 1 else [each * scale for each in gradients])

    def run(packed: Tensors, wire: int) -> Tensors:
        def start(inputs: Sequence[Any]) -> list[int]:
            options = ASYNC, node.name, *reduction.terms, wire
            if len(inputs) == 1:
                return [_operations.reducescatter(inputs[0], *options)]
            return [_operations.grouped_reducescatter(list(inputs), *options)]

        return _differentiable(node, start, packed, _any_rows, backward)

    return all_compressed(reduction.compression, tensors, run)
