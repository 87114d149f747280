"""Gradients that travel together, in place, as one operation."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ringfuse import synchronize

from .._adapter import buckets
from .._adapter.gradients import Reduction
from .._comm.compression import quantizes, wire_of
from .._comm.operations import grouped_allreduce
from .._comm.refusals import Arguments, Place, keeps_place
from ._flat import Flat, Part
from ._layout import in_memory_order

# What the ranks hold as a parameter's gradient; between these, the number of sparse dimensions.
# The largest value over the ranks is what they all end up with.
MISSING, DENSE = 0, 127
_VECTOR_BYTES = 16


class Transfer(NamedTuple):
    handle: int
    wait: Callable[[], object]


def _place_of_bucket(given: Arguments) -> Place:
    return Place("grouped_allreduce", given["name"], given["reduction"].process_set)


@keeps_place(_place_of_bucket)
def start_in_place(reduction: Reduction, tensors: list[Tensor], name: str) -> Transfer:
    compression, options = reduction.compression, (name, *reduction.terms)
    wire = wire_of(compression)
    if wire is not None:
        handle = grouped_allreduce(tensors, True, False, *options, wire, True)
        return Transfer(handle, lambda: synchronize(handle))
    packed, contexts = zip(*(compression.compress(tensor.detach()) for tensor in tensors))
    handle = grouped_allreduce(list(packed), True, False, *options, 0, True)

    def wait() -> None:
        for tensor, reduced, context in zip(tensors, synchronize(handle), contexts):
            tensor.detach().copy_(compression.decompress(reduced, context))

    return Transfer(handle, wait)


class Slot:
    """What is known about one parameter of an optimizer."""

    __slots__ = (
        *("_known", "arrival", "bucket", "hook", "kind"),
        *("layout", "name", "parameter", "repeats"),
    )

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name, self.parameter = name, parameter
        self.hook: Any = None
        self.bucket: Bucket | None = None
        self.kind = MISSING  # In the latest reduction, over all ranks.
        self.layout = torch.contiguous_format  # Channels last if it is so on all ranks.
        self.arrival = 0  # Its place in this pass's order, from 1; 0 until it arrives.
        self.repeats = False  # Whether a backward pass has ever added to it twice.
        self.pin_gradient()

    def pin_gradient(self) -> None:
        """The script can see this gradient from now on, so it stays where it is."""
        gradient = self.parameter.grad
        self._known = None if gradient is None else weakref.ref(gradient)

    def may_move(self, gradient: Tensor) -> bool:
        return self.arrival > 0 and (self._known is None or self._known() is not gradient)

    def local_kind(self) -> int:
        gradient = self.parameter.grad
        if gradient is None:
            return MISSING
        return gradient.sparse_dim() if gradient.is_sparse else DENSE


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


class Bucket:
    """If it is `flat`, it travels as one tensor, and the ranks compare only its size."""

    def __init__(self, name: str, slots: list[Slot], flat: bool) -> None:
        self.name, self.slots, self._is_flat = name, slots, flat
        # Odd sizes go last, where they misalign no others.
        self._laid_out = sorted(
            slots, key=lambda s: flat and bytes_of(s.parameter) % _VECTOR_BYTES > 0
        )
        self.awaited = len(slots)
        self._transfer: Transfer | None = None
        self._flat: Flat | None = None
        self._stand_ins: list[tuple[Slot, Tensor]] = []
        self._versions: list[tuple[Slot, Tensor, int]] = []
        self._streams: dict[int, torch.cuda.Stream] = {}

    def note_stream(self, parameter: Tensor) -> None:
        """In a hook: a gradient is written on the stream that forward used its parameter on."""
        gpu = parameter.get_device()
        if (handle := torch._C._cuda_getCurrentRawStream(gpu)) not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(gpu)

    @property
    def in_flight(self) -> bool:
        return self._transfer is not None

    def start(self, reduction: Reduction) -> int:
        """Returns the operation's handle, for which only `finish` may wait."""
        in_backward, self.awaited = self.awaited < len(self.slots), len(self.slots)
        parts, self._stand_ins, self._versions = [], [], []
        for slot in self._laid_out:
            gradient = slot.parameter.grad
            if gradient is None or gradient.is_sparse:
                gradient, may_move = _stand_in(slot.parameter), True
                self._stand_ins.append((slot, gradient))
            else:
                may_move = self._is_flat and in_backward and slot.may_move(gradient)
                self._versions.append((slot, gradient, gradient._version))
            parts.append(Part(gradient, slot.layout, may_move))
        self._follow_streams(parts)
        if self._travels_flat(parts, reduction):
            self._flat = Flat(parts)
            tensors = [self._flat.tensor]
        else:
            tensors = [in_memory_order(gradient, layout) for gradient, layout, _ in parts]
        self._transfer = start_in_place(reduction, tensors, self.name)
        return self._transfer.handle

    def _travels_flat(self, parts: list[Part], reduction: Reduction) -> bool:
        # Compression has its own copies to make.
        is_flat = self._is_flat and wire_of(reduction.compression) == 0
        return is_flat and len({part.gradient.dtype for part in parts}) == 1

    def lay_out(self, reduction: Reduction) -> None:
        """Moves the gradients into a new bucket while they may, in case the script keeps them."""
        gradients = [(slot, slot.parameter.grad) for slot in self._laid_out]
        parts = [
            Part(gradient, slot.layout, True)
            for slot, gradient in gradients
            if gradient is not None and not gradient.is_sparse and slot.may_move(gradient)
        ]
        if len(parts) == len(gradients) and self._travels_flat(parts, reduction):
            for gradient, _, _ in parts:
                if gradient.is_cuda:  # Its memory, which is freed, may be another stream's.
                    gradient.record_stream(torch.cuda.current_stream(gradient.device))
            Flat(parts)

    def _follow_streams(self, parts: list[Part]) -> None:
        while self._streams:
            handle, written_on = self._streams.popitem()
            if handle != torch._C._cuda_getCurrentRawStream(written_on.device_index):
                current = torch.cuda.current_stream(written_on.device)
                current.wait_stream(written_on)
                for part in parts:  # Its memory is freed when it moves.
                    part.gradient.record_stream(current)

    def finish(self) -> None:
        """Waits. The slots' kinds must be up to date."""
        transfer, flat, stand_ins = self._transfer, self._flat, self._stand_ins
        edited = [each[0].name for each in self._versions if _was_edited(*each, flat)]
        self._transfer, self._flat, self._stand_ins, self._versions = None, None, [], []
        if transfer is not None:
            transfer.wait()
        if edited:
            raise ValueError(
                f"the gradient of {edited[0]} was changed while it was being reduced. Change it in "
                "a hook of that parameter, or after optimizer.synchronize()"
            )
        if flat is not None:
            flat.copy_back()
        for slot, gradient in stand_ins:
            if slot.kind != MISSING:
                slot.parameter.grad = (
                    gradient if slot.kind == DENSE else gradient.to_sparse(slot.kind)
                )


def _was_edited(slot: Slot, gradient: Tensor, version: int, flat: Flat | None) -> bool:
    now = slot.parameter.grad
    if now is not gradient:
        return now is not None
    if gradient._version == version:
        return False
    # A script's views of one buffer share a version, which then says nothing about this one.
    size = gradient.untyped_storage().nbytes()
    return size == bytes_of(gradient) or (flat is not None and size == bytes_of(flat.tensor))


def _stand_in(parameter: Tensor) -> Tensor:
    dense = torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
    return dense if parameter.grad is None else dense.add_(parameter.grad.detach())


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def fill_buckets(
    slots: list[Slot], name: str, reduction: Reduction, lasting: bool = False
) -> list[Bucket]:
    """Those that are `lasting` are flat on GPUs. The ranks must have compared the shapes."""
    on_gpus, limit = any(is_on_gpu(slot.parameter) for slot in slots), buckets.GPU_BUCKET_BYTES

    def place_of(slot: Slot) -> Hashable:
        parameter = slot.parameter
        if not is_on_gpu(parameter):
            return parameter.device
        # A large one goes alone, and so needs no copy.
        return parameter.device, parameter.dtype, bytes_of(parameter) >= limit and slot.name

    members = buckets.divide(
        slots,
        lambda s: bytes_of(s.parameter),
        place_of,
        limit if on_gpus else None,
        quantizes(reduction.compression),
        starts_small=on_gpus,
    )
    return [
        Bucket(f"{name}.{number}", bucket, lasting and is_on_gpu(bucket[0].parameter))
        for number, bucket in enumerate(members)
    ]
