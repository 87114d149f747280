"""Joins a graph's small tensors for their trip through Python, which costs each about 30 µs.

On a GPU it costs each a wait for the device, so there all are joined, in a graph or not.
"""

from __future__ import annotations

import collections
from typing import Any, Callable

import tensorflow as tf

from ._tensors import bytes_of

_LARGEST_BYTES = 128 << 10  # Two copies of this much take about as long.


# It also gets the indices of the original tensors that each of its own is made of.
Reduce = Callable[[list[Any], list[list[int]]], list[Any]]


def apart(tensors: list[Any], reduce: Reduce) -> list[Any]:
    return reduce(tensors, [[index] for index in range(len(tensors))])


def packed(tensors: list[Any], reduce: Reduce) -> list[Any]:
    """The same as `apart`, for a reduction that treats every element alike."""
    has_gpu = bool(tf.config.list_logical_devices("GPU"))
    if tf.executing_eagerly() and not has_gpu:
        return apart(tensors, reduce)
    by_dtype = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        if bytes_of(tensor) and (has_gpu or bytes_of(tensor) <= _LARGEST_BYTES):
            by_dtype[tensor.dtype].append(index)
    packs = [indices for indices in by_dtype.values() if len(indices) > 1]
    alone = sorted(set(range(len(tensors))).difference(*packs))
    flat = [tf.concat([tf.reshape(tensors[i], [-1]) for i in pack], 0) for pack in packs]
    reduced = reduce([tensors[index] for index in alone] + flat, [[i] for i in alone] + packs)
    results = dict(zip(alone, reduced))
    for pack, whole in zip(packs, reduced[len(alone) :]):
        parts = tf.split(whole, [tensors[index].shape.num_elements() for index in pack])
        results.update({i: tf.reshape(part, tensors[i].shape) for i, part in zip(pack, parts)})
    return [results[index] for index in range(len(tensors))]
