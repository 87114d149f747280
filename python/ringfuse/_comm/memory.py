"""Tensors in memory that the ranks of a host can all reach."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np

from .world import communicator


def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any = np.float32) -> Any:
    """An uninitialised NumPy array, or for a dtype of torch's a CPU tensor, in shared memory.

    An allreduce in place within a host makes no copy if all its tensors come from here on every
    rank. This call is not collective.
    """
    extents = [operator.index(n) for n in (shape if np.iterable(shape) else [shape])]
    torch = sys.modules.get("torch")
    for_torch = torch is not None and isinstance(dtype, torch.dtype)
    if not for_torch and (dtype := np.dtype(dtype)).hasobject:
        raise ValueError(f"unsupported dtype {dtype}: shared memory cannot hold objects")
    size = math.prod(extents) * dtype.itemsize
    if min(extents, default=0) < 0 or size >= 1 << 63:
        raise ValueError(f"cannot allocate a tensor of shape {extents}")
    try:
        # torch cannot change the dtype of no bytes.
        memory = communicator().allocate(max(size, dtype.itemsize))
    except MemoryError:
        raise MemoryError(f"cannot allocate {size} bytes for a tensor of shape {extents}") from None
    if torch is None or not for_torch:
        return np.ndarray(extents, dtype, memory.numpy(np.dtype(np.uint8)))
    flat = torch.from_dlpack(memory.__dlpack__()).view(dtype)
    return flat[: math.prod(extents)].view(extents).detach()
