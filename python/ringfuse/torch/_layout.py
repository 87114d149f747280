"""The order of a tensor's elements in memory."""

from __future__ import annotations

import torch
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def layout_of(dimensions: int, channels_last: bool) -> torch.memory_format:
    return _CHANNELS_LAST[dimensions] if channels_last else torch.contiguous_format


def is_channels_last(tensor: Tensor) -> bool:
    layout = _CHANNELS_LAST.get(tensor.dim())
    return layout is not None and tensor.is_contiguous(memory_format=layout)


def in_memory_order(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    if layout is torch.contiguous_format:
        return tensor
    return tensor.permute(0, *range(2, tensor.dim()), 1)
