"""The blocking collectives, which autograd can differentiate.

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

from .._adapter.gradients import check_differentiable
from .._adapter.names import backward_name
from .._comm.compression import Compressor, all_compressed, wire_of
from .._comm.reduce_ops import NONLINEAR, resolve_op
from .._comm.refusals import keeps_place
from ._derivatives import through_reduction

_Many = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# From the gradients of the outputs, and the inputs if they were saved, to those of the inputs.
_Rule = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    """Maps tensors to as many tensors by `forward`, and their gradients by `rule`."""

    @staticmethod
    def forward(
        ctx: Any, forward: _Many, rule: _Rule, saves_inputs: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rule = rule
        ctx.save_for_backward(*(tensors if saves_inputs else ()))
        return tuple(forward(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.rule(gradients, ctx.saved_tensors)


def _record(forward: _Many, backward: _Many, tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(_Collective.apply(forward, lambda of, _: backward(of), False, *tensors))


def _wants_gradient(tensor: object) -> bool:
    return getattr(tensor, "requires_grad", False) and torch.is_grad_enabled()


def _is_recorded(tensor: Tensor, out: Tensor | None) -> bool:
    if out is not None and _wants_gradient(tensor):
        raise ValueError("a call with out has no gradient; detach the tensor, or leave out away")
    return _wants_gradient(tensor)


def _record_reduction(
    run: Callable[[Sequence[Tensor], Compressor], Sequence[Tensor]],
    rule: _Rule,
    tensors: Sequence[Tensor],
    compression: Compressor,
    op: int,
) -> list[Tensor]:
    """The user's own compressor stays outside the node, so that autograd sees what it does."""
    built_in = _builtin_or_none(compression)

    def record(packed: list[Tensor], _: int) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = _Collective.apply(
            lambda inputs: run(inputs, built_in), rule, op in NONLINEAR, *packed
        )
        return outputs

    return all_compressed(compression, tensors, record)


def _allreduce_rule(
    reduce: Callable[..., Sequence[Tensor]],
    name: str | None,
    compression: Compressor,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> _Rule:
    name, compression = backward_name(name), _builtin_or_none(compression)

    def rule(gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        check_differentiable(op)
        if op not in NONLINEAR:
            return reduce(gradients, None, name, compression, op, prescale, postscale, process_set)
        totals = reduce(gradients, None, name, compression, rf.Sum, 1, postscale, process_set)
        return through_reduction(grouped_allreduce, totals, inputs, name, op, prescale, process_set)

    return rule


def _builtin_or_none(compression: Compressor) -> Compressor:
    return Compression.none if wire_of(compression) is None else compression


@keeps_place("allreduce")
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

    Its gradient is the derivative of the sum of the ranks' losses.
    """
    options = resolve_op(op, average), prescale_factor, postscale_factor, process_set
    if not _wants_gradient(tensor):
        output: Tensor = rf.allreduce(tensor, None, name, compression, *options)
        return output
    return _record_reduction(
        lambda inputs, wire: [rf.allreduce(inputs[0], None, name, wire, *options)],
        _allreduce_rule(lambda of, *rest: [allreduce(of[0], *rest)], name, compression, *options),
        [tensor],
        compression,
        options[0],
    )[0]


@keeps_place("grouped_allreduce")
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
    return _record_reduction(
        lambda inputs, wire: rf.grouped_allreduce(inputs, None, name, wire, *options),
        _allreduce_rule(grouped_allreduce, name, compression, *options),
        tensors,
        compression,
        options[0],
    )


def _allgather_rule(tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet) -> _Many:
    rows = [tensor.shape[0] if tensor.dim() else 0 for tensor in tensors]
    name = backward_name(name)

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        starts = rf.allgather([rows], name, process_set)[: process_set.rank()].sum(0).tolist()
        averages = grouped_allreduce(gradients, name=name, process_set=process_set)
        return [whole.narrow(0, *part) for whole, part in zip(averages, zip(starts, rows))]

    return backward


@keeps_place("allgather")
def allgather(
    tensor: Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Joins all ranks' tensors along their first dimension, whose length may differ.

    Its gradient is this rank's rows of the ranks' average gradient.
    """
    if not _is_recorded(tensor, out):
        output: Tensor = rf.allgather(tensor, name, process_set, out=out)
        return output
    return _record(
        lambda inputs: [rf.allgather(inputs[0], name, process_set)],
        _allgather_rule([tensor], name, process_set),
        [tensor],
    )[0]


@keeps_place("grouped_allgather")
def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """`allgather` of many tensors as one operation."""
    tensors = list(tensors)
    if not any(map(_wants_gradient, tensors)):
        return rf.grouped_allgather(tensors, name, process_set)
    rule = _allgather_rule(tensors, name, process_set)
    return tuple(_record(lambda x: rf.grouped_allgather(x, name, process_set), rule, tensors))


@keeps_place("broadcast")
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


@keeps_place("alltoall")
def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Any:
    """Sends `splits[r]` rows to rank r. With `splits`, also returns how many came from each rank.

    Gradients go back the way that their rows came.
    """
    if not _is_recorded(tensor, out):
        return rf.alltoall(tensor, splits, name, process_set, out=out)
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
) -> _Rule:
    name = backward_name(name)

    def rule(gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        scale = postscale if op in NONLINEAR else prescale * postscale
        scale *= (process_set.size() or 1) if op == rf.Sum else 1  # As in Horovod.
        scaled = gradients if scale == 1 else [gradient * scale for gradient in gradients]
        if op not in NONLINEAR:
            return grouped_allgather(scaled, name, process_set)
        # The gradient of an allgather is an average, and a second derivative needs the sum.
        ranks = process_set.size() or 1
        wholes = grouped_allgather([_gradient_times(ranks, g) for g in scaled], name, process_set)
        return through_reduction(grouped_allreduce, wholes, inputs, name, op, prescale, process_set)

    return rule


def _gradient_times(factor: int, tensor: Tensor) -> Tensor:
    """The same values, whose gradient is multiplied."""
    if not _wants_gradient(tensor):
        return tensor
    return _record(lambda of: [of[0].clone()], lambda of: [of[0] * factor], [tensor])[0]


@keeps_place("reducescatter")
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Returns this rank's rows of the allreduce.

    For Sum and Average its gradient is Horovod's, which is the derivative times the ranks' number.
    """
    options = op, process_set, prescale_factor, postscale_factor
    if not _is_recorded(tensor, out):
        output: Tensor = rf.reducescatter(tensor, name, compression, *options, out=out)
        return output
    return _record_reduction(
        lambda inputs, wire: [rf.reducescatter(inputs[0], name, wire, *options)],
        _reducescatter_rule(name, *options),
        [tensor],
        compression,
        op,
    )[0]


@keeps_place("grouped_reducescatter")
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
    return _record_reduction(
        lambda inputs, wire: rf.grouped_reducescatter(inputs, name, wire, *options),
        _reducescatter_rule(name, *options),
        tensors,
        compression,
        op,
    )
