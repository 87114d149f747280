"""Gives every rank the root's model and optimizer."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

import ringfuse as rf

from .._comm.refusals import Place, keeps_place
from ._lazy import broadcast_later
from ._parameters import list_parameters, shape_of


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrites tensors with the root's: a `state_dict()`, `(name, tensor)` pairs, or tensors.

    Those of a lazy module follow in its first forward pass, unless the root has them already.
    """
    pairs = _shape_like_root(params, root_rank)
    errors: list[Exception] = []
    pending: dict[int, int] = {}  # Handles, by the address of their storage.

    def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
        """The peers go on to their next tensor whatever happens here, so this rank must too."""
        try:
            return function(*arguments)
        except Exception as error:
            errors.append(error)

    for name, tensor in pairs:
        if is_lazy(tensor):
            broadcast_later(tensor, name, root_rank)
            continue
        storage = tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0
        attempt(rf.synchronize, pending.get(storage))  # Views of one storage may overlap.
        pending[storage] = attempt(rf.broadcast_async_, tensor, root_rank, name)
    for handle in pending.values():
        attempt(rf.synchronize, handle)
    if errors:
        raise errors[0]


def _named_tensors(params: Any) -> list[tuple[str | None, Tensor]]:
    """In the same order on all ranks."""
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
    named = [(None if name is None else str(name), tensor) for name, tensor in pairs]
    return sorted(named, key=lambda pair: pair[0] or "")


@keeps_place(lambda _: Place("allgather", "broadcast_parameters.sz"))
def _shape_like_root(params: Any, root_rank: int) -> list[tuple[str | None, Tensor]]:
    """The tensors, with the lazy ones given a shape where the root's have one."""
    pairs = _named_tensors(params)
    own = [index for index, (_, tensor) in enumerate(pairs) if is_lazy(tensor)]
    everyone = rf.allgather_object(own, "broadcast_parameters")
    if not any(everyone):
        return pairs
    shapes = [shape_of(tensor) for _, tensor in pairs]
    shapes = rf.broadcast_object(shapes, root_rank, "broadcast_parameters")
    for index, ((name, tensor), shape) in enumerate(zip(pairs, shapes)):
        if shape is None and not all(index in lazy for lazy in everyone):
            raise ValueError(
                f"{name or 'a parameter'} has no shape yet on the root, but has one on other "
                "ranks; run the root's model once first"
            )
        if shape is not None and is_lazy(tensor):
            tensor.materialize(tuple(shape))
    return pairs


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


@keeps_place(lambda _: Place("allgather", "optimizer_state.shapes.sz"))
def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: nn.Module | None = None
) -> None:
    """Gives every rank the root's optimizer state and options, whatever state it had itself.

    If the root's optimizer has yet to step, trainable parameters get a gradient of zeros, as in
    Horovod; the sparse embeddings of `model` do not.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("cannot broadcast torch.optim.LBFGS state")
    send_optimizer_state(optimizer, root_rank)
    if not any(optimizer.state.values()):
        _zero_missing_gradients(optimizer, model)


def send_optimizer_state(optimizer: Optimizer, root_rank: int) -> None:
    parameters = list_parameters(optimizer)
    _check_same_parameters(optimizer)
    tensors: list[Tensor] = []
    outline = _outline(optimizer, parameters, tensors) if rf.rank() == root_rank else None
    outline = rf.broadcast_object(outline, root_rank, "optimizer_state")
    if rf.rank() != root_rank:
        _adopt(optimizer, parameters, outline, tensors)
    named = {f"optimizer_state.{number}": tensor for number, tensor in enumerate(tensors)}
    broadcast_parameters(named, root_rank)


def _check_same_parameters(optimizer: Optimizer) -> None:
    mine = [[shape_of(p) for p in group["params"]] for group in optimizer.param_groups]
    everyone = rf.allgather_object(zlib.crc32(str(mine).encode()), "optimizer_state.shapes")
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


def _zero_missing_gradients(optimizer: Optimizer, model: nn.Module | None) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):
        return
    sparse = {
        module.weight
        for module in (() if model is None else model.modules())
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
    }
    for parameter in list_parameters(optimizer):
        if is_lazy(parameter):
            continue
        if parameter.requires_grad and parameter.grad is None and parameter not in sparse:
            parameter.grad = torch.zeros_like(parameter)
