"""Wraps a v1 optimizer, and passes a Keras one on to `ringfuse.keras`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from .._adapter.gradients import Options, check_groups, checked_passes, checked_reduction
from .._comm.compression import Compression, Compressor
from .._comm.process_sets import ProcessSet, global_process_set
from .._comm.reduce_ops import Adasum, Average
from ._reducer import Reducer
from ._stepper import Stepper, unzip
from ._tensors import is_variable
from ._tracing import unconverted


class _DistributedOptimizer(tf.compat.v1.train.Optimizer):
    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, options: Options, *devices: str
    ) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer = optimizer
        self._adasum = None
        if options.reduction.op == Adasum:  # It combines the ranks' steps, not their gradients.
            self._adasum = Reducer(
                dataclasses.replace(options, scale_local_gradients=False), *devices
            )
            options = dataclasses.replace(options, stays_local=True)
        self._stepper = Stepper(options, *devices)

    def register_local_var(self, var: Any) -> None:
        """Keeps this variable's gradient on its rank."""
        self._stepper.keep_local(var)
        if self._adasum is not None:
            self._adasum.keep_local(var)

    @unconverted
    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        gradients, variables = unzip(self._optimizer.compute_gradients(*args, **kwargs))
        return list(zip(self._stepper.reduce_early(gradients, variables), variables))

    @unconverted
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        gradients, variables = unzip(grads_and_vars)
        combined = self._stepper.combine(gradients, variables)

        def step() -> Any:
            pairs = list(zip(combined, variables))
            return self._optimizer.apply_gradients(pairs, global_step, *args, **kwargs)

        def adasum_step() -> Any:
            moved = [each for each, gradient in zip(variables, combined) if gradient is not None]
            return self._combine_steps(step, moved)

        return self._stepper.if_due(
            combined,
            step if self._adasum is None else adasum_step,
            lambda: None if global_step is None else global_step.assign_add(1),
        )

    def _combine_steps(self, step: Any, variables: list[Any]) -> Any:
        assert self._adasum is not None
        starts = [tf.raw_ops.DeepCopy(x=each.read_value()) for each in variables]
        with tf.control_dependencies(starts):
            stepped = step()
        with tf.control_dependencies([] if stepped is None else [stepped]):
            changes = [each.read_value() - start for each, start in zip(variables, starts)]
        routes = self._adasum.routes([None] * len(variables), variables, applying=True)
        changes = self._adasum.follow(routes, changes, variables)
        return tf.group(*(v.assign(s + c) for v, s, c in zip(variables, starts, changes)))

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer._trackable_children(*args, **kwargs)


def wrap(
    optimizer: Any, name: str | None, use_locking: bool, options: Options, *devices: str
) -> Any:
    if isinstance(optimizer, _DistributedOptimizer):
        raise ValueError("the optimizer is a DistributedOptimizer already")
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        from ..keras._wrapping import wrap as wrap_keras

        return wrap_keras(optimizer, options, *devices)
    if options.passes_per_step > 1 and tf.compat.v1.executing_eagerly_outside_functions():
        raise ValueError(
            "backward_passes_per_step > 1 with a v1 optimizer needs a v1 graph; in eager "
            "execution, use a Keras optimizer"
        )
    return _DistributedOptimizer(optimizer, name, use_locking, options, *devices)


@unconverted
def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns an optimizer that applies the gradients of all ranks. It takes v1's and Keras's."""
    check_groups(groups, num_groups, is_variable)
    options = Options(
        checked_reduction(op, gradient_predivide_factor, compression, process_set),
        sparse_as_dense,
        scale_local_gradients,
        checked_passes(backward_passes_per_step),
        average_aggregated_gradients,
    )
    return wrap(optimizer, name, use_locking, options, device_dense, device_sparse)
