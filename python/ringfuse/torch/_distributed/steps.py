"""torch's collectives in terms of Ringfuse's. Each function submits one operation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ringfuse import Average, Max, Min, ProcessSet, Product, Sum

from ..._comm import operations
from ..._comm.operations import ASYNC, IN_PLACE
from .._sparse import start_sparse_allreduce

_NATIVE = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product}
_ON_BOOLS = {"SUM": Max, "MAX": Max, "MIN": Min, "PRODUCT": Min}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


class Step(NamedTuple):
    """An operation in flight, and what puts its output where torch wants it."""

    handle: int
    deliver: Callable[[Any], None] | None = None


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensor.detach().contiguous().view(-1) for tensor in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _write(target: Tensor, source: Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)
    if target.is_cuda and not target.is_sparse:  # They may have been allocated on another stream.
        for tensor in target, source:
            tensor.record_stream(torch.cuda.current_stream(target.device))


def _deal(targets: Sequence[Tensor], flat: Tensor) -> None:
    counts = [target.numel() for target in targets]
    if sum(counts) != flat.numel():
        raise ValueError(f"{flat.numel()} elements came, but the output holds {sum(counts)}")
    for target, part in zip(targets, flat.split_with_sizes(counts)):
        _write(target, part.view(target.shape))


def _is_plain(tensor: Tensor) -> bool:
    """Whether the core can write to it as a flat array."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _shares_memory(output: Tensor, flat: Tensor) -> bool:
    """For contiguous tensors."""
    starts = output.data_ptr(), flat.data_ptr()
    return max(starts) < min(starts[0] + output.nbytes, starts[1] + flat.nbytes)


def _filling(output: Tensor, start: Callable[[Tensor], int], apart: bool) -> Step:
    """`start` submits an operation that writes to a flat tensor: the output itself, if it can."""
    if _is_plain(output) and not apart:
        return Step(start(output.detach().view(-1)))
    flat = output.new_empty(output.numel())
    return Step(start(flat), lambda _: _deal([output], flat))


def _deal_counted(targets: Sequence[Tensor], expected: list[int], pair: tuple[Tensor, Any]) -> None:
    counts = list(map(int, pair[1]))
    if counts != expected:
        raise ValueError(f"the ranks sent {counts} elements, but the output is for {expected}")
    _deal(targets, pair[0])


def _as_native(tensor: Tensor, op: Any) -> tuple[Tensor, int]:
    """A tensor and a reduce op of Ringfuse's that give the same result."""
    name = op.op.name
    if name == "PREMUL_SUM":
        _, factor = op.__getstate__()
        return (tensor.detach() * factor).to(tensor.dtype).view(tensor.shape), Sum
    if tensor.dtype is torch.bool and name in _ON_BOOLS:
        return tensor.view(torch.uint8), _ON_BOOLS[name]
    if name not in _NATIVE:
        raise ValueError(f"the ringfuse back end cannot reduce with {name}")
    return tensor, _NATIVE[name]


def title_of(collective: str, op: Any) -> str:
    """The operation that carries a collective. With a bitwise op it is one that does not reduce."""
    if op is None or op.op.name not in _BITWISE:
        return collective
    return "allgather" if collective == "allreduce" else "alltoall"


def _fold_bits(op: Any, tensor: Tensor) -> Callable[[Tensor], Tensor] | None:
    """For a bitwise op, which Ringfuse lacks: what reduces a tensor with one row a rank."""
    combine = _BITWISE.get(op.op.name)
    if combine is None:
        return None
    if tensor.is_floating_point() or tensor.is_complex():
        raise ValueError(f"{op.op.name} needs integers or bools, not {tensor.dtype}")
    return lambda rows: functools.reduce(combine, rows.unbind())


def allreduce(ranks: ProcessSet, tensor: Tensor, op: Any, alone: bool = True) -> Step:
    """In place. One that is `alone` fuses with no other, so its rounding repeats."""
    if fold := _fold_bits(op, tensor):
        handle = operations.allgather(tensor.detach()[None], ASYNC, None, ranks)
        return Step(handle, lambda rows: _write(tensor, fold(rows)))
    operand, native = _as_native(tensor, op)
    if tensor.is_sparse:
        handle, reduce = start_sparse_allreduce(operand, None, native, ranks)
        return Step(handle, lambda entries: _write(tensor, reduce(*entries).coalesce()))
    handle = operations.allreduce(operand, IN_PLACE, ASYNC, None, native, 1, 1, ranks, 0, alone)
    if operand is tensor:
        return Step(handle)
    return Step(handle, lambda result: _write(tensor, result.view(tensor.dtype)))


def reducescatter(ranks: ProcessSet, output: Tensor, flat: Tensor, op: Any, alone: bool) -> Step:
    size = ranks.size() or 1
    if flat.numel() != size * output.numel() or flat.dtype != output.dtype:
        raise ValueError(
            f"the input must be {size} times the output's {output.numel()} elements of "
            f"{output.dtype}, but it is {flat.numel()} of {flat.dtype}"
        )
    rows = flat.view(size, output.numel())
    if fold := _fold_bits(op, rows):
        handle = operations.alltoall(rows, None, ASYNC, None, ranks)
        return Step(handle, lambda pair: _deal([output], fold(pair[0])))
    operand, native = _as_native(rows, op)

    def start(share: Tensor) -> int:
        target = share.view(operand.dtype)[None]
        return operations.reducescatter_into(operand, target, native, ranks, alone)

    # As with NCCL, the output may be this rank's part of the input.
    return _filling(output, start, apart=_shares_memory(output, operand))


def broadcast(ranks: ProcessSet, tensor: Tensor, root: int) -> Step:
    return Step(operations.broadcast(tensor, IN_PLACE, ASYNC, root, None, ranks))


def _check_dtype(outputs: Sequence[Tensor], tensor: Tensor) -> None:
    if any(output.dtype != tensor.dtype for output in outputs):
        raise ValueError(f"the output must have the input's dtype, {tensor.dtype}")


def allgather_into(ranks: ProcessSet, output: Tensor, tensor: Tensor) -> Step:
    """Every rank gives as many elements."""
    _check_dtype([output], tensor)
    flat, size = flatten([tensor]), ranks.size() or 1
    if output.numel() != size * flat.numel():
        raise ValueError(
            f"the output must be {size} times the input's {flat.numel()} elements, but it is "
            f"{output.numel()}"
        )
    own_part = output.data_ptr() + (ranks.rank() or 0) * flat.nbytes
    apart = flat.data_ptr() != own_part and _shares_memory(output, flat)
    return _filling(output, lambda whole: operations.allgather_into(flat, whole, ranks), apart)


def allgather(
    ranks: ProcessSet, outputs: Sequence[Tensor], expected: list[int], tensor: Tensor
) -> Step:
    """The ranks' elements, which `expected` counts, fill the outputs one after another."""
    _check_dtype(outputs, tensor)
    handle = operations.counted_allgather(flatten([tensor]), ranks)
    return Step(handle, functools.partial(_deal_counted, outputs, expected))


def alltoall(
    ranks: ProcessSet, outputs: Sequence[Tensor], expected: list[int], flat: Tensor, sent: list[int]
) -> Step:
    """`sent` and `expected` count the elements for and from each rank."""
    if [(output.dtype, output.numel()) for output in outputs] == [(flat.dtype, sum(expected))]:

        def start(whole: Tensor) -> int:
            return operations.alltoall_into(flat, sent, whole, expected, ranks)

        return _filling(outputs[0], start, _shares_memory(outputs[0], flat))
    handle = operations.alltoall(flat, sent, ASYNC, None, ranks)
    return Step(handle, functools.partial(_deal_counted, outputs, expected))
