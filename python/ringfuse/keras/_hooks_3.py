"""Where an optimizer of Keras 3 meets the other ranks: in `apply`, which every route reaches."""

from __future__ import annotations

import functools
from typing import Any, Callable

import keras

from .._capture.patching import wrap
from ._framework import backend


def _apply(
    outer: Any, inner: Any, apply: Callable[[Any, Any], Any], gradients: Any, variables: Any
) -> None:
    """`outer` is the optimizer that the script called: `inner`, or a loss scaler around it."""
    if inner._applying or not len(gradients) or (variables is None and not outer.built):
        apply(gradients, variables)
        return
    stepper = inner._stepper
    variables = list(outer._trainable_variables if variables is None else variables)
    if len(variables) != len(gradients):
        raise ValueError(f"there are {len(gradients)} gradients for {len(variables)} variables")
    if stepper.accumulates and not outer.built:  # A branch cannot make variables.
        outer.build(variables)
    combined = stepper.combine(gradients, variables)
    inner._applying = True
    try:
        stepper.if_due(
            combined, lambda: apply(combined, variables), lambda: inner.iterations.assign_add(1)
        )
    finally:
        inner._applying = False


class Hooks:
    _applying = False

    @backend().uncompiled  # type: ignore[untyped-decorator]
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        _apply(self, self, super().apply, grads, trainable_variables)  # type: ignore[misc]


def _reduce_before_loss_scalers() -> None:
    """A scaler skips its inner optimizer on an overflow, so all ranks must see the overflow first.

    Its class is changed, since `compile` and scripts put a plain one around our optimizer.
    """
    original = keras.optimizers.LossScaleOptimizer.apply
    distributed = backend().uncompiled(_apply)

    @functools.wraps(original)
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        inner, plain = self.inner_optimizer, functools.partial(original, self)
        if not isinstance(inner, Hooks):
            return plain(grads, trainable_variables)
        return distributed(self, inner, plain, grads, trainable_variables)

    keras.optimizers.LossScaleOptimizer.apply = apply
    wrap(keras.optimizers.LossScaleOptimizer, "stateless_apply", _scaled_stateless_apply)


def _scaled_stateless_apply(
    original: Any, self: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
) -> Any:
    """JAX's `fit` calls this, which branches on an overflow without going through `apply`."""
    inner = self.inner_optimizer
    if not isinstance(inner, Hooks) or not self.built:
        return original(self, optimizer_variables, grads, trainable_variables)
    if inner._stepper.accumulates:  # type: ignore[attr-defined]
        raise ValueError("stateless_apply cannot keep the sum of backward_passes_per_step")
    combined = inner._stepper.combine(grads, self._trainable_variables)  # type: ignore[attr-defined]
    inner._applying = True
    try:
        return original(self, optimizer_variables, combined, trainable_variables)
    finally:
        inner._applying = False


_reduce_before_loss_scalers()
