"""Batch normalization by the statistics of all ranks."""

from __future__ import annotations

import inspect
from typing import Any

import tensorflow as tf

from .._adapter.gradients import Reduction
from .._adapter.names import BATCH_NORM
from .._comm.compression import Compression
from .._comm.elastic_client import is_elastic
from .._comm.process_sets import global_process_set
from .._comm.reduce_ops import Sum
from .._comm.world import size
from . import _primitives
from ._execution import Node
from ._tracing import operation_name, unconverted

_SUM = Reduction(Sum, 1.0, 1.0, Compression.none, global_process_set)


@tf.keras.utils.register_keras_serializable("ringfuse")
class SyncBatchNormalization(tf.keras.layers.BatchNormalization):
    """In training its statistics are those of the joined batch. The ranks' parts may differ."""

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization does not support fused=True or fused=None")
        if hasattr(self, "_fused_batch_norm"):  # Keras 2 would otherwise go round `_moments`.
            kwargs["fused"] = False
        super().__init__(**kwargs)
        self.supports_jit = False

    # Keras has no public hook here. Both Keras 2 and Keras 3 have this one.
    @unconverted
    def _moments(self, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        own_moments = super()._moments
        mean, variance = own_moments(inputs, *args, **kwargs)
        if size() == 1 and not is_elastic():
            return mean, variance
        mask = inspect.signature(own_moments).bind(inputs, *args, **kwargs).arguments.get("mask")
        count = _count(inputs, mask) / tf.cast(tf.size(mean), tf.float64)
        # In float64, since E[x²] - E[x]² cancels. An empty batch has NaN for both.
        wide_mean, wide_variance = (
            tf.where(count > 0, tf.cast(each, tf.float64), 0) for each in (mean, variance)
        )
        second = wide_variance + tf.square(wide_mean)
        sums = count * tf.stack([tf.ones_like(wide_mean), wide_mean, second])
        name = operation_name(f"{BATCH_NORM}.{self.name}", "Allreduce", sums, True)
        node = Node(name, global_process_set, may_capture=False)
        total, first, second = tf.unstack(_primitives.allreduce(node, [sums], _SUM)[0], 3)
        first, second = tf.math.divide_no_nan(first, total), tf.math.divide_no_nan(second, total)
        spread = tf.maximum(second - tf.square(first), 0)
        return tf.cast(first, mean.dtype), tf.cast(spread, variance.dtype)


def _count(inputs: Any, mask: Any) -> Any:
    """The elements that the statistics cover, over all channels."""
    elements = tf.cast(tf.size(inputs, tf.int64), tf.float64)
    if mask is None:
        return elements
    kept = tf.reduce_sum(tf.cast(mask, tf.float64))
    return tf.math.divide_no_nan(elements * kept, tf.cast(tf.size(mask), tf.float64))
