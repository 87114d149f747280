"""What `ringfuse.keras` needs of JAX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NoReturn, TypeVar

import jax
import numpy as np

import ringfuse
import ringfuse.jax as adapter

from .._adapter.gradients import Options, check_registered, is_shared
from .._adapter.names import gradients_scope
from .._comm.process_sets import size_of
from ..jax._collectives import reduce
from ..jax._primitive import is_eager
from ..jax._summed_once import SumCheck
from ._framework import keras

_Function = TypeVar("_Function")


def uncompiled(function: _Function) -> _Function:
    """Under JAX the collectives are compiled too."""
    return function


class Stepper:
    """As `ringfuse.tensorflow`'s, which says more. It runs while a step is traced."""

    accumulates = False

    def __init__(self, options: Options, *devices: str) -> None:
        if options.passes_per_step > 1:
            raise ValueError(
                "on JAX a step keeps no state but the optimizer's, so backward_passes_per_step "
                "cannot work; give the optimizer gradient_accumulation_steps"
            )
        self._options = options
        self._local: dict[int, Any] = {}
        self.is_used = False
        self._check = SumCheck(options.reduction)

    def keep_local(self, variable: Any) -> None:
        self._local[id(variable)] = variable

    def combine(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        reduction = self._options.reduction
        check_registered(reduction.process_set)
        self.is_used = True
        divisor = size_of(reduction.process_set) if self._options.scale_local_gradients else 1
        own, shared = {}, {}
        for index, (gradient, variable) in enumerate(zip(gradients, variables)):
            if gradient is None:
                continue
            gradient = keras.ops.convert_to_tensor(gradient, sparse=False)
            if id(variable) in self._local:
                own[index] = gradient / divisor
            else:
                shared[index] = gradient
        if is_shared(reduction.process_set):
            self._check((f"{variables[i].path} (number {i})", each) for i, each in shared.items())
            shared = reduce("allreduce", shared, gradients_scope(shared), reduction)
        return list(map({**own, **shared}.get, range(len(gradients))))

    def if_due(self, _: object, step: Callable[[], Any], skip: Callable[[], Any]) -> Any:
        return step()


def collective(kind: str, value: Any, **options: Any) -> Any:
    """Outside a trace the rows may differ between ranks, as on the other back ends."""
    tensor = keras.ops.convert_to_tensor(value)
    if not is_eager():
        return getattr(adapter, kind)(tensor, **options)
    return keras.ops.convert_to_tensor(getattr(ringfuse, kind)(np.asarray(tensor), **options))


def forget_traces() -> None:
    """JAX would reuse a model's step that was traced with the plain optimizer."""
    jax.clear_caches()


def broadcast_variables(variables: list[Any], root_rank: int, device: str) -> None:
    values = adapter.broadcast([variable.value for variable in variables], root_rank)
    for variable, value in zip(variables, values):
        variable.assign(value)


def broadcast_global_variables(root_rank: int) -> None:
    raise RuntimeError(
        "broadcast_global_variables() needs a TensorFlow v1 graph. "
        "Use BroadcastGlobalVariablesCallback."
    )


def multiplier_of(variables: list[Any]) -> Callable[[float], object]:
    return lambda factor: [variable.assign(variable * factor) for variable in variables]


def copy_values(variables: list[Any]) -> NoReturn:
    raise NotImplementedError(
        "a KerasState does not work on JAX, whose compiled steps cannot follow an elastic reset; "
        "set KERAS_BACKEND to tensorflow or torch"
    )
