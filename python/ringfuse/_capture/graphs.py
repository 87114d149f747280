"""What the adapter, the debugger and the profiler need of the TensorFlow graph being traced."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def unorder(node: Any) -> None:
    """Takes a node out of the program order. It still always runs."""
    ordering = tf.compat.v1.get_default_graph().experimental_acd_manager
    if ordering is not None:
        ordering.run_independently(node)


def why_no_callback() -> str | None:
    """Why the graph cannot call Python in this process, if it cannot."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "in a v1 graph"
    if not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None:
        return "inside XLA, which cannot call back; jit_compile=False would let it"
    if "ParameterServerStrategy" in type(tf.distribute.get_strategy()).__name__:
        return "under ParameterServerStrategy, which runs the steps in other processes"
    return None


def is_first_replica() -> bool:
    """Of those in this process."""
    if not tf.distribute.has_strategy() or (replica := tf.distribute.get_replica_context()) is None:
        return True
    number = tf.get_static_value(replica.replica_id_in_sync_group) or 0
    return bool(number % len(tf.distribute.get_strategy().extended.worker_devices) == 0)
