"""Where an optimizer of Keras 2, or tf-keras, meets the other ranks.

A loss scaler calls its inner optimizer's aggregation before it looks for overflows.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..tensorflow._stepper import Stepper, unzip
from ..tensorflow._tracing import unconverted


class _Hooks:
    _stepper: Stepper
    iterations: Any

    def _reduce_early(self, pairs: Iterable[Any]) -> list[tuple[Any, Any]]:
        gradients, variables = unzip(pairs)
        return list(zip(self._stepper.reduce_early(gradients, variables), variables))

    def _combine(self, pairs: Iterable[Any]) -> list[tuple[Any, Any]]:
        gradients, variables = unzip(pairs)
        return list(zip(self._stepper.combine(gradients, variables), variables))

    @unconverted
    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **options: Any) -> Any:
        apply = super().apply_gradients  # type: ignore[misc]
        if not self._stepper.accumulates:
            return apply(grads_and_vars, *args, **options)
        pairs = list(grads_and_vars)
        aggregates = options.get("experimental_aggregate_gradients", True)
        if aggregates and not options.get("skip_gradients_aggregation"):
            pairs = self._combine(pairs)
        options["experimental_aggregate_gradients"] = False
        return self._stepper.if_due(
            unzip(pairs)[0],
            lambda: apply(pairs, *args, **options),
            lambda: self.iterations.assign_add(1),
        )


class Hooks(_Hooks):
    @unconverted
    def compute_gradients(self, *args: Any, **options: Any) -> list[tuple[Any, Any]]:
        return self._reduce_early(super().compute_gradients(*args, **options))  # type: ignore[misc]

    _compute_gradients = compute_gradients  # Horovod has both.

    @unconverted
    def aggregate_gradients(self, grads_and_vars: Iterable[Any]) -> list[tuple[Any, Any]]:
        return self._combine(grads_and_vars)


class LegacyHooks(_Hooks):
    """For `keras.optimizers.legacy`."""

    @unconverted
    def _compute_gradients(self, *args: Any, **options: Any) -> list[tuple[Any, Any]]:
        return self._reduce_early(super()._compute_gradients(*args, **options))  # type: ignore[misc]

    @unconverted
    def get_gradients(self, loss: Any, params: Any) -> list[Any]:
        return self._stepper.reduce_early(super().get_gradients(loss, params), params)  # type: ignore[misc]

    @unconverted
    def _aggregate_gradients(self, grads_and_vars: Iterable[Any]) -> list[tuple[Any, Any]]:
        return self._combine(grads_and_vars)
