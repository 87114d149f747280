"""The collectives on lists of dense tensors, with their gradients.

Each gradient calls these same functions, and so can be differentiated again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

from .._adapter.gradients import Reduction, check_differentiable, extreme_of_inputs
from .._adapter.names import backward_name
from .._comm import operations
from .._comm.collectives import broadcast_async
from .._comm.compression import Compression, all_compressed
from .._comm.handles import synchronize
from .._comm.operations import ASYNC, NEW
from .._comm.process_sets import ProcessSet, global_process_set
from .._comm.reduce_ops import NONLINEAR, Average, Product, Sum
from .._comm.refusals import Place, keeping_place
from ._execution import Node, Start, execute
from ._job_ops import rank_in, size_in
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


def _placed(node: Node, kind: str, grouped: bool, start: Start) -> Start:
    """In a graph a call can be refused long after the function that added it has returned."""
    title = f"grouped_{kind}" if grouped else kind
    return functools.partial(keeping_place, Place(title, node.name, node.process_set), start)


def _same(tensor: Any) -> Any:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _any_rows(tensor: Any) -> Any:
    return tf.TensorSpec([None, *tensor.shape[1:]] if tensor.shape.rank else None, tensor.dtype)


def _average_over(process_set: ProcessSet) -> Reduction:
    return Reduction(Average, 1.0, 1.0, Compression.none, process_set)


def allreduce(node: Node, tensors: Tensors, reduction: Reduction, bucket: bool = False) -> Tensors:
    def run(node: Node, reduction: Reduction, packed: Tensors, wire: int) -> Tensors:
        terms = reduction.terms
        repeats = not tf.executing_eagerly() and all(t.shape.is_fully_defined() for t in packed)
        spares: dict[int, Any] | None = {} if repeats else None

        def start(inputs: Sequence[Any]) -> list[int]:
            options = NEW, ASYNC, node.name, *terms, wire, bucket
            if len(inputs) == 1 and not bucket:
                return [operations.allreduce(inputs[0], *options)]
            return [operations.grouped_allreduce(list(inputs), *options, spares, node.contents)]

        def backward(back: Node, gradients: Tensors, inputs: Tensors) -> Tensors:
            check_differentiable(reduction.op)
            if reduction.op not in NONLINEAR:
                return run(back, reduction, gradients, wire)
            summing = dataclasses.replace(reduction, op=Sum, prescale=1.0)
            return _through_reduction(back, reduction, run(back, summing, gradients, wire), inputs)

        placed = _placed(node, "allreduce", len(packed) != 1 or bucket, start)
        return _differentiable(node, placed, packed, _same, backward)

    return all_compressed(
        reduction.compression, tensors, lambda x, wire: run(node, reduction, x, wire)
    )


def _through_reduction(
    back: Node, reduction: Reduction, totals: Tensors, inputs: Tensors
) -> Tensors:
    """For Min, Max and Product: from the gradients of `op(prescale * input)`, summed over ranks."""
    process_set, prescale = reduction.process_set, reduction.prescale

    def reduce(tensors: Tensors, part: str, op: int, prescale: float = 1.0) -> Tensors:
        node = dataclasses.replace(back, name=back.name and f"{back.name}.{part}")
        return allreduce(node, tensors, Reduction(op, prescale, 1.0, Compression.none, process_set))

    if reduction.op == Product:
        # Row r leaves out rank r. Dividing the product by the input would fail at a zero.
        rank = rank_in(process_set)
        is_own = tf.equal(tf.range(size_in(process_set)), rank)
        rows = [tf.where(is_own, tf.ones([], x.dtype), x[..., None]) for x in inputs]
        others = reduce(rows, "others", Product, prescale)
        return [total * product[..., rank] for total, product in zip(totals, others)]
    values = list(map(tf.stop_gradient, inputs))
    extremes = reduce(values, "extreme", extreme_of_inputs(reduction.op, prescale))
    wins = [tf.cast(tf.equal(x, extreme), tf.int32) for x, extreme in zip(values, extremes)]
    # Ranks that tie share the gradient, as in `tf.reduce_max`.
    return [
        total * prescale * tf.cast(won, total.dtype) / tf.cast(tied, total.dtype)
        for total, won, tied in zip(totals, wins, reduce(wins, "ties", Sum))
    ]


def allgather(node: Node, tensors: Tensors, allow_join: bool = False) -> Tensors:
    process_set = node.process_set

    def start(inputs: Sequence[Any]) -> list[int]:
        options = ASYNC, node.name, process_set
        if len(inputs) == 1 and not allow_join:
            return [operations.allgather(inputs[0], *options)]
        return [operations.grouped_allgather(list(inputs), *options, allow_join)]

    def backward(back: Node, gradients: Tensors, inputs: Tensors) -> Tensors:
        rows = tf.stack([tf.shape(tensor, tf.int64)[0] for tensor in inputs])
        counting = dataclasses.replace(back, name=back.name and f"{back.name}.rows")
        [table] = allgather(counting, [rows[None]])
        first = tf.reduce_sum(table[: rank_in(process_set)], 0)
        averages = allreduce(back, gradients, _average_over(process_set))
        return [whole[first[i] : first[i] + rows[i]] for i, whole in enumerate(averages)]

    placed = _placed(node, "allgather", len(tensors) != 1 or allow_join, start)
    return _differentiable(node, placed, tensors, _any_rows, backward)


def broadcast(node: Node, tensors: Tensors, root_rank: int) -> Tensors:
    def start(inputs: Sequence[Any]) -> list[int]:
        names = [node.name]
        if len(inputs) > 1:
            names = [node.name and f"{node.name}.{index}" for index in range(len(inputs))]
        handles, errors = [], []
        for tensor, name in zip(inputs, names):  # All of them, as the peers submit all.
            try:
                handles.append(broadcast_async(tensor, root_rank, name, node.process_set))
            except Exception as error:
                errors.append(error)
        for handle in handles if errors else ():
            with contextlib.suppress(Exception):
                synchronize(handle)
        if errors:
            raise errors[0]
        return handles

    def backward(back: Node, gradients: Tensors, _: Tensors) -> Tensors:
        averages = allreduce(back, gradients, _average_over(node.process_set))
        # Unlike new zeros, these stay in the graph, so a second derivative reaches every rank.
        is_root = rank_in(global_process_set) == root_rank
        return [tf.where(is_root, each, tf.zeros_like(each)) for each in averages]

    return _differentiable(node, start, tensors, _same, backward)


def alltoall(node: Node, tensor: Any, splits: Any) -> tuple[Any, Any]:
    """Returns the rows that came, and their number from each rank."""
    extra = [] if splits is None else [splits]

    def start(inputs: Sequence[Any]) -> list[int]:
        counts = inputs[1].numpy() if extra else None
        return [operations.alltoall(inputs[0], counts, ASYNC, node.name, node.process_set)]

    def forward(rows: Any) -> tuple[Tensors, Callable[..., Any]]:
        specs = _any_rows(tensor), tf.TensorSpec([None], tf.int32)
        placed = _placed(node, "alltoall", False, start)
        output, received = execute(node, placed, [rows, *extra], lambda: list(specs))

        def gradient(upstream: Any, _: Any) -> Any:
            upstream = _dense_or_zeros(upstream, output)
            sent = alltoall(_backward_node(node, upstream), upstream, received)[0]
            unsent = tf.zeros_like(tensor[tf.shape(sent)[0] :], sent.dtype)
            return [tf.ensure_shape(tf.concat([sent, unsent], 0), tensor.shape)]

        return [output, received], gradient

    output, received = _record(forward, [tensor])
    return output, received


def _gradient_times(factor: Any, tensor: Any) -> Any:
    """The same values, whose gradient is multiplied."""
    return _record(lambda x: ([tf.identity(x)], lambda upstream: [upstream * factor]), [tensor])[0]


def reducescatter(node: Node, tensors: Tensors, reduction: Reduction) -> Tensors:
    def backward(back: Node, gradients: Tensors, inputs: Tensors) -> Tensors:
        def ranks(like: Any) -> Any:
            return tf.cast(size_in(reduction.process_set), like.dtype)

        if reduction.op in NONLINEAR:
            # The gradient of an allgather is an average, and a second derivative needs the sum.
            scaled = [_gradient_times(ranks(g), g * reduction.postscale) for g in gradients]
            return _through_reduction(back, reduction, allgather(back, scaled), inputs)
        scale = reduction.prescale * reduction.postscale
        scaled = gradients if scale == 1 else [each * scale for each in gradients]
        # As in Horovod.
        return allgather(back, [g * ranks(g) for g in scaled] if reduction.op == Sum else scaled)

    def run(packed: Tensors, wire: int) -> Tensors:
        def start(inputs: Sequence[Any]) -> list[int]:
            options = ASYNC, node.name, *reduction.terms, wire
            if len(inputs) == 1:
                return [operations.reducescatter(inputs[0], *options)]
            return [operations.grouped_reducescatter(list(inputs), *options)]

        placed = _placed(node, "reducescatter", len(packed) != 1, start)
        return _differentiable(node, placed, packed, _any_rows, backward)

    return all_compressed(reduction.compression, tensors, run)
