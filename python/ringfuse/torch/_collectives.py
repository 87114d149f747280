"""The blocking collectives, which autograd can differentiate, with Horovod's gradients.

`Function.apply` costs more than a small allreduce, so it is skipped when no gradient is wanted.
Each backward calls these same functions, and so can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Callable

import torch
from torch import Tensor

import ringfuse as rf
from ringfuse import Average, Compression, ProcessSet, global_process_set

from .._compression import Compressor, all_compressed, wire_of
from .._gradients import reducescatter_gradient_scale
from .._names import backward_name
from .._reduce_ops import resolve_op

_Many = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    """Maps tensors to as many tensors by `forward`, and their gradients by `backward`."""

    @staticmethod
    def forward(ctx: Any, forward: _Many, backward: _Many, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.rule = backward
        return tuple(forward(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(gradients)


def _record(forward: _Many, backward: _Many, tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(_Collective.apply(forward, backward, *tensors))


def _wants_gradient(tensor: object) -> bool:
    return getattr(tensor, "requires_grad", False) and torch.is_grad_enabled()


def _record_compressed(
    run: Callable[[Sequence[Tensor], Compressor], Sequence[Tensor]],
    backward: _Many,
    tensors: Sequence[Tensor],
    compression: Compressor,
) -> list[Tensor]:
    """The user's own compressor stays outside the node, so that autograd sees what it does."""
    built_in = _builtin_or_none(compression)
    return all_compressed(
        compression,
        tensors,
        lambda packed, _: _record(lambda x: run(x, built_in), backward, packed),
    )


def _builtin_or_none(compression: Compressor) -> Compressor:
    return Compression.none if wire_of(compression) is None else compression


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns `postscale_factor * op(prescale_factor * tensor)` over all ranks.

    Its gradient is the same allreduce of the ranks' gradients.
    """
    options = resolve_op(op, average), prescale_factor, postscale_factor, process_set
    if not _wants_gradient(tensor):
        output: Tensor = rf.allreduce(tensor, None, name, compression, *options)
        return output
    back = backward_name(name), _builtin_or_none(compression), *options
    return _record_compressed(
        lambda inputs, wire: [rf.allreduce(inputs[0], None, name, wire, *options)],
        lambda gradients: [allreduce(gradients[0], None, *back)],
        [tensor],
        compression,
    )[0]


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` of many tensors as one operation."""
    tensors = list(tensors)
    options = resolve_op(op, average), prescale_factor, postscale_factor, process_set
    if not any(map(_wants_gradient, tensors)):
        return rf.grouped_allreduce(tensors, None, name, compression, *options)
    back = backward_name(name), _builtin_or_none(compression), *options
    return _record_compressed(
        lambda inputs, wire: rf.grouped_allreduce(inputs, None, name, wire, *options),
        lambda gradients: grouped_allreduce(gradients, None, *back),
        tensors,
        compression,
    )


def _allgather_rule(tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet) -> _Many:
    rows = [tensor.shape[0] if tensor.dim() else 0 for tensor in tensors]
    name = backward_name(name)

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        starts = rf.allgather([rows], name, process_set)[: process_set.rank()].sum(0).tolist()
        averages = grouped_allreduce(gradients, name=name, process_set=process_set)
        return [whole.narrow(0, *part) for whole, part in zip(averages, zip(starts, rows))]

    return backward


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Joins all ranks' tensors along their first dimension, whose length may differ.

    Its gradient is this rank's rows of the ranks' average gradient.
    """
    if not _wants_gradient(tensor):
        output: Tensor = rf.allgather(tensor, name, process_set)
        return output
    return _record(
        lambda inputs: [rf.allgather(inputs[0], name, process_set)],
        _allgather_rule([tensor], name, process_set),
        [tensor],
    )[0]


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """`allgather` of many tensors as one operation."""
    tensors = list(tensors)
    if not any(map(_wants_gradient, tensors)):
        return rf.grouped_allgather(tensors, name, process_set)
    rule = _allgather_rule(tensors, name, process_set)
    return tuple(_record(lambda x: rf.grouped_allgather(x, name, process_set), rule, tensors))


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns a copy of the root's tensor.

    Its gradient is the ranks' average gradient on the root, and zero elsewhere.
    """
    if not _wants_gradient(tensor):
        output: Tensor = rf.broadcast(tensor, root_rank, name, process_set)
        return output

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        average = allreduce(gradients[0], name=backward_name(name), process_set=process_set)
        if rf.rank() == root_rank:
            return [average]
        # Unlike new zeros, these stay in the graph, so a second derivative reaches every rank.
        return [average.clone().zero_()]

    return _record(
        lambda inputs: [rf.broadcast(inputs[0], root_rank, name, process_set)], backward, [tensor]
    )[0]


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to rank r. With `splits`, also returns how many came from each rank.

    Gradients go back the way that their rows came.
    """
    if not _wants_gradient(tensor):
        return rf.alltoall(tensor, splits, name, process_set)
    shape, received = tensor.shape, None

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        nonlocal received
        output, received = rf.synchronize(rf.alltoall_async(inputs[0], splits, name, process_set))
        return [output]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        sent, _ = alltoall(gradients[0], received, backward_name(name), process_set)
        unsent = shape[0] - len(sent)
        return [torch.cat([sent, sent.new_zeros(unsent, *shape[1:])]) if unsent else sent]

    [output] = _record(forward, backward, [tensor])
    return output if splits is None else (output, received)


def _reducescatter_rule(
    name: str | None, op: int, process_set: ProcessSet, prescale: float, postscale: float
) -> _Many:
    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        scale = reducescatter_gradient_scale(op, prescale, postscale, process_set)
        scaled = gradients if scale == 1 else [gradient * scale for gradient in gradients]
        return grouped_allgather(scaled, backward_name(name), process_set)

    return backward


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns this rank's rows of the allreduce.

    Its gradient is the allgather of the ranks' gradients, scaled, and for Sum times their number.
    """
    options = op, process_set, prescale_factor, postscale_factor
    if not _wants_gradient(tensor):
        output: Tensor = rf.reducescatter(tensor, name, compression, *options)
        return output
    return _record_compressed(
        lambda inputs, wire: [rf.reducescatter(inputs[0], name, wire, *options)],
        _reducescatter_rule(name, *options),
        [tensor],
        compression,
    )[0]


def grouped_reducescatter(
    tensors: Iterable[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of many tensors as one operation."""
    tensors = list(tensors)
    options = op, process_set, prescale_factor, postscale_factor
    if not any(map(_wants_gradient, tensors)):
        return rf.grouped_reducescatter(tensors, name, compression, *options)
    return _record_compressed(
        lambda inputs, wire: rf.grouped_reducescatter(inputs, name, wire, *options),
        _reducescatter_rule(name, *options),
        tensors,
        compression,
    )
