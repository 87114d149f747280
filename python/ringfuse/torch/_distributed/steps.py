"""Turns the calls of `torch.distributed` into Ringfuse's operations.

The core takes dense tensors where they lie. Any other goes through a copy.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ringfuse import Average, Max, Min, Product, Sum, poll

from ... import _core
from ..._comm import operations
from ..._comm.opaque import mover_of
from ..._comm.process_sets import PrivateSet
from .._sparse import start_sparse_allreduce
from .work import Step, Tracker

_NATIVE = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product}
_ON_BOOLS = {"SUM": Max, "MAX": Max, "MIN": Min, "PRODUCT": Min}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_IN_PLACE = _core.flat_allreduce, _core.flat_reduce, _core.flat_broadcast, _core.flat_recv
_OVERLAPS = 1

Function = Callable[..., Any]


def _options(op: int, alone: bool = True) -> tuple[Any, ...]:
    """One that is `alone` fuses with no other, so its rounding repeats."""
    return None, op, 1.0, 1.0, 0, alone


# The core's options for each op that it has.
OPTIONS = {getattr(ReduceOp, name): _options(op) for name, op in _NATIVE.items()}


def _write(target: Tensor, source: Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        # As with Gloo, autograd does not hear of it.
        (target if target.is_sparse else target.data).copy_(source)
    if target.is_cuda and not target.is_sparse:  # They may have been allocated on another stream.
        for tensor in target, source:
            tensor.record_stream(torch.cuda.current_stream(target.device))


def _scatter(targets: Sequence[Tensor], flat: Tensor) -> None:
    for target, part in zip(targets, flat.reshape(-1).split_with_sizes(counts_of(targets))):
        _write(target, part.view(target.shape))


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _is_plain(tensor: Tensor) -> bool:
    """Whether the core can take it as a flat array."""
    if tensor.layout is not torch.strided:
        raise ValueError(f"the tensor's layout is {tensor.layout}; call to_dense() on it first")
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _export(read: Tensor, written: Tensor | None, in_place: bool) -> tuple[Any, Any]:
    library = mover_of(read)
    exported = library.export_in_place(read) if in_place else library.export(read)
    return exported, None if written is None else mover_of(written).export_in_place(written)


def _check_dtype(outputs: Sequence[Tensor], tensor: Tensor) -> None:
    if any(output.dtype != tensor.dtype for output in outputs):
        raise ValueError(f"the output must have the input's dtype, {tensor.dtype}")


def title_of(collective: str, op: Any) -> str:
    """The operation that carries a collective. With a bitwise op it is one that does not reduce."""
    if op is None or op.op.name not in _BITWISE:
        return collective
    return "alltoall" if collective == "reducescatter" else "allgather"


def _fold_bits(op: Any, tensor: Tensor) -> Callable[[Tensor], Tensor] | None:
    """For a bitwise op, which Ringfuse lacks: what reduces a tensor with one row a rank."""
    combine = _BITWISE.get(op.op.name)
    if combine is None:
        return None
    if tensor.is_floating_point() or tensor.is_complex():
        raise ValueError(f"{op.op.name} needs integers or bools, not {tensor.dtype}")
    return lambda rows: functools.reduce(combine, rows.unbind())


class Submitter:
    """Starts one group's operations. A root or a peer is a rank of the job."""

    def __init__(self, ranks: PrivateSet, tracker: Tracker) -> None:
        self._ranks, self._tracker = ranks, tracker
        self._communicator = ranks.communicator

    def _values_of(self, tensor: Tensor) -> Tensor:
        """For a copy. The core orders its own reads after earlier calls, but not these."""
        self._tracker.finish_users_of([tensor], staged_only=False)
        return tensor.detach()

    def _copy_of(self, tensor: Tensor) -> Tensor:
        return self._values_of(tensor).clone(memory_format=torch.contiguous_format)

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        return torch.cat([self._values_of(tensor).reshape(-1) for tensor in tensors])

    def run_exported(
        self, function: Function, source: Tensor, target: Tensor | None, peer: int, detail: Any
    ) -> bool:
        """A blocking call on tensors that the core cannot read by itself, such as a GPU's."""
        if source.is_sparse or not _is_plain(source) or not (target is None or _is_plain(target)):
            return False
        exported = _export(source, target, function in _IN_PLACE)
        return function(self._communicator, *exported, peer, detail, True) is not NotImplemented

    def start(
        self, function: Function, source: Tensor, target: Any, peer: int = 0, detail: Any = None
    ) -> Step:
        """`function` is one of the core's flat calls."""
        handle = function(self._communicator, source, target, peer, detail, False)
        if handle is not NotImplemented:
            return Step(handle)
        in_place = function in _IN_PLACE

        def attempt(read: Tensor, written: Tensor | None) -> Any:
            return function(
                self._communicator, *_export(read, written, in_place), peer, detail, False
            )

        read = source
        if not _is_plain(source):
            if in_place and torch._debug_has_internal_overlap(source) == _OVERLAPS:
                raise ValueError("cannot write to a tensor whose elements share memory; clone it")
            read = self._values_of(source).resolve_conj().resolve_neg().contiguous()
        if in_place or target is None:
            is_copy = in_place and read is not source
            return Step(attempt(read, None), (lambda: _write(source, read)) if is_copy else None)
        if _is_plain(target) and (handle := attempt(read, target)) is not NotImplemented:
            return Step(handle)
        flat = target.new_empty(target.numel())
        return Step(attempt(read, flat), lambda: _scatter([target], flat))

    def broadcast(self, tensor: Tensor, root: int, is_root: bool) -> Step:
        if is_root and (not _is_plain(tensor) or self._tracker.messages_on(tensor)):
            tensor = self._copy_of(tensor)
        return self.start(_core.flat_broadcast, tensor, None, root)

    def message(self, function: Function, tensor: Tensor, peer: int, tag: int) -> Step:
        """A receive starts at once, but fills its tensor after the earlier messages on it."""
        others = self._tracker.messages_on(tensor)
        if function is _core.flat_send or not others:
            return self.start(function, tensor, None, peer, tag)
        received = torch.empty_like(tensor)

        def copy_out() -> None:
            for other in others:
                other.finish()
            _write(tensor, received)

        return Step(self.start(function, received, None, peer, tag).handle, copy_out)

    def start_for_many(
        self, function: Function, source: Tensor, targets: Sequence[Tensor], peer: int, detail: Any
    ) -> Step:
        """The output fills the targets one after another."""
        if len(targets) == 1:
            return self.start(function, source, targets[0], peer, detail)
        _check_dtype(targets, source)
        flat = source.new_empty(sum(counts_of(targets)))
        step = self.start(function, source, flat, peer, detail)
        return Step(step.handle, lambda: _scatter(targets, flat))

    def _as_native(self, tensor: Tensor, op: Any) -> tuple[Tensor, int]:
        """A tensor and a reduce op of Ringfuse's that give the same result."""
        name = op.op.name
        if name == "PREMUL_SUM":
            _, factor = op.__getstate__()
            return (self._values_of(tensor) * factor).to(tensor.dtype).view(tensor.shape), Sum
        if tensor.dtype is torch.bool and name in _ON_BOOLS:
            return tensor.view(torch.uint8), _ON_BOOLS[name]
        if name not in _NATIVE or tensor.dtype is torch.bool:
            raise ValueError(f"the ringfuse back end cannot reduce {tensor.dtype} with {name}")
        return tensor, _NATIVE[name]

    def _start_sum(
        self, function: Function, operand: Tensor, target: Any, root: int, op: int, alone: bool
    ) -> Step:
        if operations.watchers:
            operations.show([operand], None, op, self._ranks)
        return self.start(function, operand, target, root, _options(op, alone))

    def reduce(
        self, tensor: Tensor, op: Any, root: int | None, keeps: bool = True, alone: bool = True
    ) -> Step:
        """In place, on the ranks that `keeps` is true on. With no root it is an allreduce."""
        if fold := _fold_bits(op, tensor):
            rows = tensor.new_empty((self._communicator.size(), *tensor.shape))
            step = self.start(_core.flat_allgather, tensor, rows)
            return Step(step.handle, (lambda: _write(tensor, fold(rows))) if keeps else None)
        operand, native = self._as_native(tensor, op)
        if tensor.is_sparse:
            operand = self._values_of(operand)
            handle, add_up = start_sparse_allreduce(operand, None, native, self._ranks)

            def take(entries: Any) -> None:
                if keeps:
                    _write(tensor, add_up(*entries).coalesce())

            return _started(handle, take)
        function = _core.flat_allreduce if root is None else _core.flat_reduce
        is_copy = operand.data_ptr() != tensor.data_ptr()
        if is_copy:
            operand = operand.contiguous()
        step = self._start_sum(function, operand, None, root or 0, native, alone)
        return Step(step.handle, lambda: _write(tensor, operand)) if is_copy and keeps else step

    def reducescatter(self, output: Tensor, tensor: Tensor, op: Any, alone: bool = True) -> Step:
        size = self._communicator.size()
        if tensor.numel() != size * output.numel() or tensor.dtype != output.dtype:
            raise ValueError(
                f"the input must be {size} times the output's {output.numel()} elements of "
                f"{output.dtype}, but it is {tensor.numel()} of {tensor.dtype}"
            )
        if fold := _fold_bits(op, tensor):
            rows = tensor.new_empty((size, output.numel()))
            step = self.start(_core.flat_alltoall, tensor, rows)
            return Step(step.handle, lambda: _scatter([output], fold(rows)))
        operand, native = self._as_native(tensor, op)
        target = output if operand.dtype is output.dtype else output.view(operand.dtype)
        return self._start_sum(_core.flat_reducescatter, operand, target, 0, native, alone)

    def reduce_each(
        self, output: Tensor, parts: Sequence[Tensor], op: Any, roots: list[int]
    ) -> list[Step]:
        """A reducescatter whose parts differ in size."""
        sums, own = list(map(self._copy_of, parts)), self._communicator.rank()
        steps = [self.reduce(part, op, root) for part, root in zip(sums, roots)]
        return [*steps, Step(None, lambda: _scatter([output], sums[own]))]

    def allgather(self, outputs: Sequence[Tensor], expected: list[int], tensor: Tensor) -> Step:
        """The ranks' elements, which `expected` counts, fill the outputs one after another."""
        _check_dtype(outputs, tensor)

        def take(pair: tuple[Tensor, list[int]]) -> None:
            flat, counts = pair
            if counts != expected:
                raise ValueError(
                    f"the ranks sent {counts} elements, but the output is for {expected}"
                )
            _scatter(outputs, flat)

        flat = self._values_of(tensor).reshape(-1)
        return _started(operations.counted_allgather(flat, self._ranks), take)


def _started(handle: int, take: Callable[[Any], None]) -> Step:
    """For an operation that has a result of its own."""
    poll(handle)  # That starts it, as the flat calls start theirs.
    return Step(handle, take=take)
