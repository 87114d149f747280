"""Gives every rank the root's model and optimizer."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import ringfuse as rf


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrites tensors with the root's: a `state_dict()`, `(name, tensor)` pairs, or tensors."""
    if isinstance(params, (Tensor, nn.Module, str)) or not isinstance(params, Iterable):
        raise ValueError(
            "params must be a state_dict(), named_parameters() or parameters(), "
            f"not a {type(params).__name__}"
        )
    entries = params.items() if isinstance(params, Mapping) else params
    pairs = [entry if isinstance(entry, tuple) else (None, entry) for entry in entries]
    for name, tensor in pairs:
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"{'an entry of params' if name is None else name} is a {type(tensor).__name__}, "
                "not a tensor; send it with broadcast_object"
            )
    with contextlib.ExitStack() as waits:
        for name, tensor in pairs:
            handle = rf.broadcast_async_(tensor, root_rank, None if name is None else str(name))
            waits.callback(rf.synchronize, handle)


@dataclass(frozen=True)
class _Blank:
    """Stands for a tensor of the root's, whose values follow."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    beside: int | None  # The index of a parameter on its device, or None for the CPU.
    sparse: Tensor | None  # A sparse tensor travels here instead.


def _replace(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """A copy of the nested containers, with `convert` applied to whatever is a `kind`."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        replaced = copy.copy(value)
        replaced.update({key: _replace(item, kind, convert) for key, item in value.items()})
        return replaced
    if type(value) in (list, tuple):
        return type(value)(_replace(item, kind, convert) for item in value)
    return value


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: nn.Module | None = None
) -> None:
    """Gives every rank the root's optimizer state and options, whatever state it had itself.

    If the root's optimizer has yet to step, trainable parameters get a gradient of zeros, as in
    Horovod; the sparse embeddings of `model` do not.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("cannot broadcast torch.optim.LBFGS state")
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    _check_same_parameters(optimizer)
    tensors: list[Tensor] = []
    outline = _outline(optimizer, parameters, tensors) if rf.rank() == root_rank else None
    outline = rf.broadcast_object(outline, root_rank, "optimizer_state")
    if rf.rank() != root_rank:
        _adopt(optimizer, parameters, outline, tensors)
    named = {f"optimizer_state.{number}": tensor for number, tensor in enumerate(tensors)}
    broadcast_parameters(named, root_rank)
    if not any(optimizer.state.values()):
        _zero_missing_gradients(optimizer, parameters, model)


def _check_same_parameters(optimizer: Optimizer) -> None:
    mine = [[tuple(p.shape) for p in group["params"]] for group in optimizer.param_groups]
    everyone = rf.allgather_object(hash(tuple(map(tuple, mine))), "optimizer_state.shapes")
    if others := [rank for rank, shapes in enumerate(everyone) if shapes != everyone[0]]:
        raise rf.MismatchError(
            f"the optimizer's parameter groups on rank {others[0]} differ from those on rank 0 in "
            "the number, order or shapes of their parameters"
        )


def _outline(optimizer: Optimizer, parameters: list[Tensor], tensors: list[Tensor]) -> Any:
    """The state with blanks for its tensors, which are added to `tensors`."""
    devices = {parameter.device: index for index, parameter in enumerate(parameters)}

    def blank(tensor: Tensor) -> _Blank:
        shape, beside = (
            tuple(tensor.shape),
            None if tensor.is_cpu else devices.get(tensor.device, 0),
        )
        if tensor.layout != torch.strided:
            return _Blank(shape, (), tensor.dtype, beside, tensor.cpu())
        tensors.append(tensor)
        strides = torch.empty_like(tensor, device="meta").stride()
        return _Blank(shape, strides, tensor.dtype, beside, None)

    state = optimizer.state
    return _replace(
        (
            [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups],
            {index: state[p] for index, p in enumerate(parameters) if p in state},
            {key: value for key, value in state.items() if not isinstance(key, Tensor)},
        ),
        Tensor,
        blank,
    )


def _adopt(
    optimizer: Optimizer, parameters: list[Tensor], outline: Any, tensors: list[Tensor]
) -> None:
    """Unlike `load_state_dict`, this casts nothing, and keeps the groups that others refer to."""

    def allocate(blank: _Blank) -> Tensor:
        device = "cpu" if blank.beside is None else parameters[blank.beside].device
        if blank.sparse is not None:
            return blank.sparse.to(device)
        tensors.append(
            torch.empty_strided(blank.shape, blank.strides, dtype=blank.dtype, device=device)
        )
        return tensors[-1]

    groups, of_parameters, of_optimizer = _replace(outline, _Blank, allocate)
    for group, options in zip(optimizer.param_groups, groups):
        own = group["params"]
        group.clear()
        group.update(params=own, **options)
    optimizer.state.clear()
    optimizer.state.update({parameters[index]: state for index, state in of_parameters.items()})
    optimizer.state.update(of_optimizer)


def _zero_missing_gradients(
    optimizer: Optimizer, parameters: list[Tensor], model: nn.Module | None
) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):
        return
    sparse = {
        module.weight
        for module in (() if model is None else model.modules())
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
    }
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None and parameter not in sparse:
            parameter.grad = torch.zeros_like(parameter)
