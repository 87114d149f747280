"""With `op=Sum`, refuses a gradient that might count twice, where its history cannot tell.

A gradient that has been summed is the same on all ranks, whatever the script did to it afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .._adapter.gradients import DIGEST_PERIOD, Reduction, mixed_sum_message, second_sum_message
from .._adapter.names import gradients_scope
from .._adapter.reduction_log import ReductionLog, bulk_of
from .._comm.compression import Compression
from .._comm.process_sets import ProcessSet
from .._comm.reduce_ops import Max
from . import _ordering, _primitives
from ._execution import Node
from ._sparse import is_sparse
from ._tensors import label_of
from ._tracing import operation_name


class SumCheck:
    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set, self._own_calls = process_set, ReductionLog(process_set)

    def require(
        self, gradients: Sequence[Any], variables: Sequence[Any], summed: Sequence[bool]
    ) -> list[Any]:
        """Raises on all ranks, or gives the graph's nodes that will.

        Those that are `summed` must be the same on all ranks. The others must not all be, if the
        script has itself reduced a tensor that is large enough to be one of them.
        """
        is_eager = tf.executing_eagerly()
        largest = self._own_calls.take_largest() if is_eager else None
        if not gradients or (largest == 0 and not any(summed)):
            return []
        digests = tf.stack(list(map(_digest, gradients)))
        if not is_eager:  # After the digests, and so after any call that they come from.
            [largest] = _ordering.call_unordered(
                lambda _: [self._own_calls.take_largest()], [digests], [tf.float64]
            )
        bulks = [1 if is_sparse(g) else bulk_of(_known(g.shape)) for g in gradients]
        may_be_own = tf.cast(tf.constant(bulks, tf.float64) <= largest, tf.int64)
        scope = gradients_scope(map(label_of, variables))
        name = operation_name(f"{scope}.check", "Allreduce", None, ignore_name_scope=True)
        highest = Reduction(Max, 1.0, 1.0, Compression.none, self._process_set)
        facts = tf.stack([digests, -digests, may_be_own])
        [combined] = _primitives.allreduce(Node(name, self._process_set), [facts], highest)
        top, minus_bottom, suspected = tf.unstack(combined, 3)
        same = tf.equal(top, -minus_bottom)
        all_same = tf.reduce_all(same | list(summed))  # One alone may be so by chance.
        wrong = tf.where(list(summed), ~same, all_same & tf.not_equal(top, 0) & (suspected > 0))
        messages = [
            (mixed_sum_message if was else second_sum_message)(variable.name)
            for variable, was in zip(variables, summed)
        ]
        first = tf.argmax(tf.cast(wrong, tf.int32))
        if not is_eager:
            return [tf.debugging.Assert(~tf.reduce_any(wrong), [tf.gather(messages, first)])]
        if tf.reduce_any(wrong):
            raise ValueError(messages[first])
        return []


def _known(shape: Any) -> list[int]:
    return [extent or 1 for extent in shape] if shape.rank is not None else []


def _digest(gradient: Any) -> Any:
    """A sum of integers, which unlike one of floats is the same on any hardware. Zeros give 0."""
    values = gradient.values if is_sparse(gradient) else gradient
    bits = tf.bitcast(tf.cast(values, tf.float32) + 0.0, tf.int32)
    flat = tf.cast(tf.reshape(bits, [-1]), tf.int64)
    return tf.reduce_sum(flat * (tf.range(tf.size(flat, tf.int64)) % DIGEST_PERIOD + 1))
