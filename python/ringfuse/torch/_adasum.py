"""An optimizer step that ranks take on their own, and then combine with Adasum."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

import ringfuse as rf

from .._adapter.gradients import Reduction
from . import _buckets
from ._parameters import list_parameters


def check_ranks(process_set: rf.ProcessSet, optimizer: torch.optim.Optimizer) -> None:
    if process_set is not rf.global_process_set:
        raise NotImplementedError("Adasum takes no process set but global_process_set")
    # On GPUs it is the hosts that count, as the core checks.
    on_cpus = not all(map(_buckets.is_on_gpu, list_parameters(optimizer)))
    if on_cpus and rf.size() & (rf.size() - 1):
        raise NotImplementedError(f"Adasum needs a power of 2 ranks, but there are {rf.size()}")


def adasum_step(
    step: Callable[[], Any], names: dict[Tensor, str], reduction: Reduction, scope: str
) -> Any:
    """Calls `step`, and replaces the change that it made to each weight by the ranks' Adasum."""
    weights = [p.detach() for p in sorted(names, key=names.__getitem__) if p.requires_grad]
    starts = [weight.clone() for weight in weights]
    loss = step()
    changes: dict[torch.device, list[Tensor]] = {}
    for weight, start in zip(weights, starts):
        changes.setdefault(weight.device, []).append(weight.sub_(start))
    try:
        for number, tensors in enumerate(changes.values()):
            _buckets.start_in_place(reduction, tensors, f"{scope}.adasum.{number}").wait()
    except BaseException:  # The program may yet save the weights.
        for weight, start in zip(weights, starts):
            weight.copy_(start)
        raise
    for weight, start in zip(weights, starts):
        weight.add_(start)
    return loss
