"""Whether tensors share memory."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

Extent = tuple[int, int]


def extent_of(tensor: Tensor) -> Extent:
    """The addresses between which it lies. A sparse tensor overlaps only itself."""
    if tensor.layout is not torch.strided:
        return -tensor._cdata, 1 - tensor._cdata
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def may_overlap(extents: Sequence[Extent], tensors: Sequence[Tensor]) -> bool:
    return any(max(a, c) < min(b, d) for c, d in map(extent_of, tensors) for a, b in extents)


def _layout_of(tensor: Tensor) -> np.ndarray:
    """An array that is never read, since the address may be a GPU's."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def share_memory(one: Tensor, other: Tensor) -> bool:
    """Exactly: two columns of a matrix do not."""
    return bool(one.numel() and other.numel()) and np.shares_memory(
        _layout_of(one), _layout_of(other)
    )
