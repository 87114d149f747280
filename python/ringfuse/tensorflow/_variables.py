"""Ringfuse's own variables, which any trace of a function may be the first to need."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf


def zeros(shape: Any, dtype: Any, name: str) -> Any:
    def make() -> Any:
        with tf.device(value.device):
            local = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES]
            return tf.compat.v1.Variable(
                value, trainable=False, collections=local, name=name, use_resource=True
            )

    with tf.init_scope():
        value = tf.zeros(shape, dtype)
        if not tf.executing_eagerly():
            return make()
    # After its first trace `tf.function` refuses new variables, but only on the tracing thread.
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(make).result()
