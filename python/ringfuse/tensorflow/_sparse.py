"""`IndexedSlices`, which are summed by joining all ranks' rows."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .._line import is_elastic
from .._reduce_ops import Average
from . import _primitives
from ._execution import Node
from ._job_ops import size_op


def is_sparse(tensor: Any) -> bool:
    return isinstance(tensor, tf.IndexedSlices)


def divided(tensor: Any, divisor: Any) -> Any:
    """Keeps a tensor sparse, and integers whole."""
    if not tf.is_tensor(divisor) and divisor == 1:
        return tensor
    if is_sparse(tensor):
        return tf.IndexedSlices(divided(tensor.values, divisor), tensor.indices, tensor.dense_shape)
    divisor = tf.cast(divisor, tensor.dtype) if tf.is_tensor(divisor) else divisor
    return tf.truncatediv(tensor, divisor) if tensor.dtype.is_integer else tensor / divisor


def allreduce(node: Node, slices: list[Any], op: int) -> list[Any]:
    parts = [tf.convert_to_tensor(part) for each in slices for part in (each.values, each.indices)]
    # Eager int32 indices lie on the host even when their values do not.
    groups = [[part] for part in parts] if tf.executing_eagerly() else [parts]
    joined = [t for group in groups for t in _primitives.allgather(node, group, allow_join=True)]
    divisor = (node.process_set.size() or 1) if op == Average else 1
    if op == Average and is_elastic():  # The graph outlives this size.
        divisor = size_op(node.process_set.process_set_id or 0)
    return [
        tf.IndexedSlices(divided(values, divisor), indices, each.dense_shape)
        for each, values, indices in zip(slices, joined[::2], joined[1::2])
    ]
