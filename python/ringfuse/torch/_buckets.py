"""Gradients that travel together, in place, as one operation."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ringfuse import synchronize

from .._adapter.buckets import divide
from .._adapter.gradients import Reduction
from .._comm.compression import wire_of
from .._comm.operations import grouped_allreduce
from .._comm.refusals import Arguments, Place, keeps_place

# What the ranks hold as a parameter's gradient; between these, the number of sparse dimensions.
# The largest value over the ranks is what they all end up with.
MISSING, DENSE = 0, 127


def _place_of_bucket(given: Arguments) -> Place:
    return Place("grouped_allreduce", given["name"], given["reduction"].process_set)


@keeps_place(_place_of_bucket)
def start_in_place(reduction: Reduction, tensors: list[Tensor], name: str) -> Callable[[], object]:
    """Starts to reduce `tensors`, and returns the function that waits."""
    compression, options = reduction.compression, (name, *reduction.terms)
    wire = wire_of(compression)
    if wire is not None:
        handle = grouped_allreduce(tensors, True, False, *options, wire, True)
        return lambda: synchronize(handle)
    packed, contexts = zip(*(compression.compress(tensor.detach()) for tensor in tensors))
    handle = grouped_allreduce(list(packed), True, False, *options, 0, True)

    def wait() -> None:
        for tensor, reduced, context in zip(tensors, synchronize(handle), contexts):
            tensor.detach().copy_(compression.decompress(reduced, context))

    return wait


class Slot:
    """What is known about one parameter of an optimizer."""

    __slots__ = ("arrival", "bucket", "hook", "kind", "name", "parameter", "permutation", "repeats")

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name, self.parameter = name, parameter
        self.hook: Any = None
        self.bucket: Bucket | None = None
        self.kind = MISSING  # In the latest reduction, over all ranks.
        self.permutation: tuple[int, ...] | None = None  # Makes a gradient dense in memory.
        self.arrival = 0  # Its place in this pass's order, from 1; 0 until it arrives.
        self.repeats = False  # Whether a backward pass has ever added to it twice.

    def local_kind(self) -> int:
        gradient = self.parameter.grad
        if gradient is None:
            return MISSING
        return gradient.sparse_dim() if gradient.is_sparse else DENSE


def is_channels_last(tensor: Tensor) -> bool:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    return layout is not None and tensor.is_contiguous(memory_format=layout)


class Bucket:
    def __init__(self, name: str, slots: list[Slot]) -> None:
        self.name, self.slots = name, slots
        self.awaited = len(slots)
        self._wait: Callable[[], object] | None = None
        self._stand_ins: list[tuple[Slot, Tensor]] = []
        self._versions: list[tuple[Slot, Tensor, int]] = []
        self._streams: set[torch.cuda.Stream] = set()

    def note_stream(self, parameter: Tensor) -> None:
        """In a hook: a gradient is written on the stream that forward used its parameter on."""
        if parameter.is_cuda:
            self._streams.add(torch.cuda.current_stream(parameter.get_device()))

    @property
    def in_flight(self) -> bool:
        return self._wait is not None

    def start(self, reduction: Reduction) -> None:
        while self._streams:
            written_on = self._streams.pop()
            current = torch.cuda.current_stream(written_on.device)
            if current != written_on:
                current.wait_stream(written_on)
        tensors, self._stand_ins, self._versions = [], [], []
        for slot in self.slots:
            gradient = slot.parameter.grad
            if gradient is None or gradient.is_sparse:
                gradient = _stand_in(slot.parameter)
                self._stand_ins.append((slot, gradient))
            else:
                self._versions.append((slot, gradient, gradient._version))
            tensors.append(gradient.permute(slot.permutation) if slot.permutation else gradient)
        self._wait = start_in_place(reduction, tensors, self.name)

    def finish(self) -> None:
        """Waits. The slots' kinds must be up to date."""
        wait, stand_ins = self._wait, self._stand_ins
        edited = [each[0].name for each in self._versions if _was_edited(*each)]
        self._wait, self._stand_ins, self._versions = None, [], []
        if wait is not None:
            wait()
        if edited:
            raise ValueError(
                f"the gradient of {edited[0]} was changed while it was being reduced. Change it in "
                "a hook of that parameter, or after optimizer.synchronize()"
            )
        for slot, gradient in stand_ins:
            if slot.kind != MISSING:
                slot.parameter.grad = (
                    gradient if slot.kind == DENSE else gradient.to_sparse(slot.kind)
                )


def _was_edited(slot: Slot, gradient: Tensor, version: int) -> bool:
    now = slot.parameter.grad
    if now is not gradient:
        return now is not None
    # Views of one buffer share a version, which then says nothing about this one.
    return gradient._version != version and gradient.untyped_storage().nbytes() == bytes_of(
        gradient
    )


def _stand_in(parameter: Tensor) -> Tensor:
    dense = torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
    return dense if parameter.grad is None else dense.add_(parameter.grad.detach())


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def fill_buckets(slots: list[Slot], name: str) -> list[Bucket]:
    members = divide(slots, lambda s: bytes_of(s.parameter), lambda s: s.parameter.device)
    return [Bucket(f"{name}.{number}", bucket) for number, bucket in enumerate(members)]
