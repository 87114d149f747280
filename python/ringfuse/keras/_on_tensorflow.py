"""What `ringfuse.keras` needs of TensorFlow."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

import ringfuse
import ringfuse.tensorflow as adapter

from ..tensorflow._stepper import Stepper
from ..tensorflow._tensors import underlying
from ..tensorflow._tracing import unconverted as uncompiled
from ..tensorflow._xla import compile_around_collectives

__all__ = ["Stepper", "compile_around_collectives", "uncompiled"]


def _has_sessions() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def is_eager() -> bool:
    return bool(tf.executing_eagerly())


def collective(kind: str, value: Any, **options: Any) -> Any:
    """Beside a v1 graph, Horovod gives an array at once."""
    if _has_sessions() and not tf.is_tensor(value):
        return getattr(ringfuse, kind)(value, **options)
    return getattr(adapter, kind)(value, **options)


def _run(op: Any) -> None:
    if _has_sessions():
        tf.compat.v1.keras.backend.get_session().run(op)


def broadcast_variables(variables: list[Any], root_rank: int, device: str) -> None:
    with tf.device(device):
        _run(adapter.broadcast_variables(variables, root_rank))


def broadcast_global_variables(root_rank: int) -> None:
    _run(adapter.broadcast_global_variables(root_rank))


def multiplier_of(variables: list[Any]) -> Callable[[float], object]:
    """A function that multiplies them all in place, in one call into TensorFlow."""

    def multiply(factor: Any) -> list[Any]:
        return [v.assign(v * tf.cast(factor, v.dtype)) for v in map(underlying, variables)]

    if _has_sessions():
        fed = tf.compat.v1.placeholder(tf.float64, [])
        op = tf.group(multiply(fed))
        return lambda factor: tf.compat.v1.keras.backend.get_session().run(op, {fed: factor})

    @tf.function(input_signature=[tf.TensorSpec([], tf.float64)], autograph=False)  # type: ignore[untyped-decorator]
    def traced(factor: Any) -> None:
        multiply(factor)

    return lambda factor: traced(factor)


def copy_values(variables: list[Any]) -> list[Any]:
    """A variable copies its buffer before it writes to one that a tensor shares."""
    if _has_sessions():
        raise NotImplementedError("a KerasState needs eager execution; use a TensorFlowState")
    return [underlying(variable).read_value() for variable in variables]
