"""Batch normalization by the statistics of all ranks."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .._compression import Compression
from .._gradients import Reduction
from .._job import size
from .._line import is_elastic
from .._process_sets import global_process_set
from .._reduce_ops import Average
from . import _primitives
from ._execution import Node
from ._tracing import operation_name, unconverted

_AVERAGE = Reduction(Average, 1.0, 1.0, Compression.none, global_process_set)


@tf.keras.utils.register_keras_serializable("ringfuse")
class SyncBatchNormalization(tf.keras.layers.BatchNormalization):
    """In training it averages the ranks' E[x] and E[x²], each rank counting equally."""

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization does not support fused=True or fused=None")
        if hasattr(self, "_fused_batch_norm"):  # Keras 2 would otherwise go round `_moments`.
            kwargs["fused"] = False
        super().__init__(**kwargs)
        self.supports_jit = False

    # Keras has no public hook here. Both Keras 2 and Keras 3 have this one.
    @unconverted
    def _moments(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        mean, variance = super()._moments(*args, **kwargs)
        if size() == 1 and not is_elastic():
            return mean, variance
        # In float64, since E[x²] - E[x]² cancels.
        wide_mean, wide_variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
        moments = tf.stack([wide_mean, wide_variance + tf.square(wide_mean)])
        name = operation_name(self.name, "Allreduce", moments, ignore_name_scope=True)
        node = Node(name, global_process_set, may_capture=False)
        first, second = tf.unstack(_primitives.allreduce(node, [moments], _AVERAGE)[0], 2)
        spread = tf.maximum(second - tf.square(first), 0)
        return tf.cast(first, mean.dtype), tf.cast(spread, variance.dtype)
