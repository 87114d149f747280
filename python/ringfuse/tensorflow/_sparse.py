"""`IndexedSlices`, which are summed by joining all ranks' rows."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .._comm.reduce_ops import Average
from . import _primitives
from ._execution import Node
from ._job_ops import size_in


def is_sparse(tensor: Any) -> bool:
    return isinstance(tensor, tf.IndexedSlices)


def divided(tensor: Any, divisor: Any) -> Any:
    """Keeps a tensor sparse. Integers become floats, as in any division."""
    if is_sparse(tensor):
        return tf.IndexedSlices(divided(tensor.values, divisor), tensor.indices, tensor.dense_shape)
    if tensor.dtype.is_integer:
        tensor = tf.truediv(tensor, tf.ones([], tensor.dtype))
    if not tf.is_tensor(divisor):
        return tensor if divisor == 1 else tensor / divisor
    return tensor / tf.cast(divisor, tensor.dtype)


def allreduce(node: Node, slices: list[Any], op: int) -> list[Any]:
    parts = [tf.convert_to_tensor(part) for each in slices for part in (each.values, each.indices)]
    # Eager int32 indices lie on the host even when their values do not.
    groups = [[part] for part in parts] if tf.executing_eagerly() else [parts]
    joined = [t for group in groups for t in _primitives.allgather(node, group, allow_join=True)]
    sums = [
        tf.IndexedSlices(values, indices, each.dense_shape)
        for each, values, indices in zip(slices, joined[::2], joined[1::2])
    ]
    if op != Average:
        return sums
    divisor = size_in(node.process_set)
    return [divided(each, divisor) for each in sums]
