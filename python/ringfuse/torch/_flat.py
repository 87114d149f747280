"""Lays a bucket's gradients out in one tensor, which NCCL then reduces where it lies.

A gradient that backward has just made moves there for good, so it is copied once, or never again if
the script keeps it. An older one stays, since a CUDA graph may hold its address. The flat tensor
lives only through its gradients: unlike a buffer that is used again, it cannot overwrite one that
the script has put aside.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Part(NamedTuple):
    gradient: Tensor
    layout: torch.memory_format  # The order of its elements that all ranks have agreed on.
    may_move: bool


def _lie_in_a_row(parts: Sequence[Part], first: Tensor) -> bool:
    storage, size, address = first.untyped_storage(), first.element_size(), first.data_ptr()
    for gradient, layout, _ in parts:
        if gradient.data_ptr() != address or not gradient.is_contiguous(memory_format=layout):
            return False
        address += gradient.numel() * size
    return address <= storage.data_ptr() + storage.nbytes()


def _users_of_memory(gradient: Tensor) -> int:
    storage = gradient.untyped_storage()  # It is a user too.
    return torch._C._storage_Use_Count(storage._cdata) - 1


class Flat:
    """For gradients of one dtype and device. It works on the current stream."""

    @torch.no_grad()
    def __init__(self, parts: Sequence[Part]) -> None:
        gradients = [part.gradient for part in parts]
        first, count = gradients[0], sum(map(Tensor.numel, gradients))
        self._stayed: list[Tensor] = []
        self._their_copies: list[Tensor] = []
        if _lie_in_a_row(parts, first):
            self.tensor = first.as_strided((count,), (1,))
            return
        self.tensor, offset = first.new_empty(count), 0
        views, moves = [], []
        for gradient, layout, may_move in parts:
            shape, is_dense = gradient.shape, gradient.is_contiguous(memory_format=layout)
            model = (
                gradient if is_dense else torch.empty(shape, device="meta", memory_format=layout)
            )
            views.append(self.tensor.as_strided(shape, model.stride(), offset))
            moves.append(is_dense and may_move and _users_of_memory(gradient) == 1)
            offset += gradient.numel()
        torch._foreach_copy_(views, gradients)
        for gradient, view, move in zip(gradients, views, moves):
            if move:
                gradient.data = view
            else:
                self._stayed.append(gradient)
                self._their_copies.append(view)

    def copy_back(self) -> None:
        if not self._stayed:
            return
        with torch.no_grad():
            torch._foreach_copy_(self._stayed, self._their_copies)
        if self.tensor.is_cuda:  # A hook may have made it on another stream.
            self.tensor.record_stream(torch.cuda.current_stream(self.tensor.device))
