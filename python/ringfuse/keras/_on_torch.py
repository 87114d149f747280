"""What `ringfuse.keras` needs of PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch._compile import _disable_dynamo as uncompiled

import ringfuse.torch as adapter

from .._adapter.buckets import divide
from .._adapter.gradients import (
    DIGEST_PERIOD,
    Options,
    check_registered,
    is_shared,
    second_sum_message,
)
from .._adapter.names import gradients_scope
from .._adapter.reduction_log import ReductionLog, bulk_of
from .._comm.compression import quantizes
from .._comm.process_sets import call_on_reset, size_of
from ..torch._buckets import bytes_of, start_in_place
from ._framework import keras

__all__ = ["Stepper", "uncompiled"]


class Stepper:
    """As `ringfuse.tensorflow`'s, which says more."""

    def __init__(self, options: Options, *devices: str) -> None:
        self._options = options
        self._local: dict[int, Any] = {}
        self._passes = 0
        self._totals: dict[int, Tensor] = {}  # By the variable's id.
        self.is_used = False
        sums = options.reduction.op == adapter.Sum
        self._own_calls = ReductionLog(options.reduction.process_set) if sums else None
        call_on_reset(self._drop_passes)

    def _drop_passes(self) -> None:
        self._passes, self._totals = 0, {}

    @property
    def accumulates(self) -> bool:
        return self._options.passes_per_step > 1

    def keep_local(self, variable: Any) -> None:
        self._local[id(variable)] = variable

    @torch.no_grad()
    def combine(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        options = self._options
        check_registered(options.reduction.process_set)
        self.is_used = True
        for gradient, variable in zip(gradients, variables):
            if gradient is None:
                continue
            gradient = keras.ops.convert_to_tensor(gradient).to_dense()
            if id(variable) in self._totals:
                self._totals[id(variable)] += gradient
            else:  # A copy, since the reduction is in place.
                self._totals[id(variable)] = gradient.clone(memory_format=torch.contiguous_format)
        self._passes = (self._passes + 1) % options.passes_per_step
        if self._passes:
            return list(gradients)
        totals = [self._totals.pop(id(variable), None) for variable in variables]
        shared = {}
        for index, (total, variable) in enumerate(zip(totals, variables)):
            if total is None:
                continue
            if options.average_passes:
                total /= options.passes_per_step
            if id(variable) in self._local:
                total /= (
                    size_of(options.reduction.process_set) if options.scale_local_gradients else 1
                )
            else:
                shared[index] = total
        if is_shared(options.reduction.process_set):
            self._refuse_second_sums(shared, variables)
            self._reduce(shared)
        return totals

    def _refuse_second_sums(self, tensors: dict[int, Tensor], variables: Sequence[Any]) -> None:
        """As `ringfuse.tensorflow`'s `SumCheck`."""
        largest = self._own_calls.take_largest() if self._own_calls else 0
        suspects = [index for index, each in tensors.items() if bulk_of(each.shape) <= largest]
        if not suspects:
            return
        digests = list(map(_digest, tensors.values()))
        tops, minus_bottoms = adapter.allreduce_(
            torch.tensor([digests, [-each for each in digests]]),
            name=f"{gradients_scope(tensors)}.check",
            op=adapter.Max,
            process_set=self._options.reduction.process_set,
        ).tolist()
        if tops == [-each for each in minus_bottoms] and any(tops):
            raise ValueError(second_sum_message(variables[suspects[0]].path))

    def _reduce(self, tensors: dict[int, Tensor]) -> None:
        scope, options = gradients_scope(tensors), self._options
        buckets = divide(
            list(tensors.values()),
            bytes_of,
            lambda t: t.device,
            options.bucket_bytes,
            quantizes(options.reduction.compression),
        )
        for number, bucket in enumerate(buckets):
            start_in_place(options.reduction, bucket, f"{scope}.{number}").wait()

    def if_due(self, _: object, step: Callable[[], Any], skip: Callable[[], Any]) -> Any:
        return skip() if self._passes else step()


def _digest(gradient: Tensor) -> int:
    bits = (gradient.float() + 0.0).view(torch.int32).flatten()
    return int((bits * (torch.arange(len(bits), device=bits.device) % DIGEST_PERIOD + 1)).sum())


def is_eager() -> bool:
    return True


def collective(kind: str, value: Any, **options: Any) -> Any:
    return getattr(adapter, kind)(keras.ops.convert_to_tensor(value), **options)


def broadcast_variables(variables: list[Any], root_rank: int, device: str) -> None:
    adapter.broadcast_parameters([variable.value for variable in variables], root_rank)


def broadcast_global_variables(root_rank: int) -> None:
    raise RuntimeError(
        "broadcast_global_variables() needs a TensorFlow v1 graph. "
        "Use BroadcastGlobalVariablesCallback."
    )


def multiplier_of(variables: list[Any]) -> Callable[[float], object]:
    tensors = [variable.value.detach() for variable in variables]
    return lambda factor: torch._foreach_mul_(tensors, factor)


def copy_values(variables: list[Any]) -> list[Tensor]:
    return [variable.value.detach().clone() for variable in variables]
