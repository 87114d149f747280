"""Takes an optimizer's gradients as it is about to apply them: adds up passes, and reduces."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Callable

import tensorflow as tf

from .._adapter.gradients import Options
from .._comm.process_sets import call_on_reset
from ._reducer import Reducer, Route
from ._sparse import divided, is_sparse
from ._tensors import underlying
from ._variables import zeros


def unzip(pairs: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """The gradients, and their variables."""
    pairs = list(pairs)
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


class Stepper:
    """Its variables are this rank's own, so they are neither saved nor broadcast."""

    def __init__(self, options: Options, device_dense: str = "", device_sparse: str = "") -> None:
        self._options = options
        self._reducer = Reducer(options, device_dense, device_sparse)
        self.is_used = False
        self._passes: Any = None
        self._totals: dict[int, tuple[Any, Any]] = {}  # By the variable's id: it, and its total.
        self.keep_local = self._reducer.keep_local
        call_on_reset(self._drop_passes)

    def _drop_passes(self) -> None:
        if self._passes is not None and tf.executing_eagerly():
            for counter in self._passes, *(total for _, total in self._totals.values()):
                counter.assign(tf.zeros_like(counter))

    @property
    def accumulates(self) -> bool:
        return self._options.passes_per_step > 1

    def reduce_early(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """For `compute_gradients`, whose caller may want to clip the average."""
        self.is_used = True
        return list(gradients) if self.accumulates else self._reducer.reduce(gradients, variables)

    def combine(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """The gradients to apply. Between steps they are zeros, which no loss scaler minds."""
        self.is_used = True
        routes = self._reducer.routes(gradients, variables, applying=True)
        if not self.accumulates:
            return self._reducer.follow(routes, gradients, variables)
        with tf.control_dependencies(self._add(gradients, variables)):
            counted = self._passes.assign_add(1)
        totals = [self._totals.get(id(underlying(each)), (None, None))[1] for each in variables]
        present = [total for total in totals if total is not None]
        if not present:
            return list(gradients)
        with tf.control_dependencies([counted]):
            combined = tf.cond(
                self._is_due(),
                lambda: self._drain(routes, totals, variables),
                lambda: [tf.zeros(total.shape, total.dtype) for total in present],
            )
        remaining = iter(tf.nest.flatten(combined))
        return [None if total is None else next(remaining) for total in totals]

    def if_due(
        self, combined: Sequence[Any], step: Callable[[], Any], skip: Callable[[], Any]
    ) -> Any:
        """Calls `step` if `combine` gave gradients to apply, and otherwise `skip`."""
        if self._passes is None:
            return step()

        def done(action: Callable[[], Any]) -> Any:
            result = action()
            with tf.control_dependencies([] if result is None else [result]):
                return tf.constant(True)

        with tf.control_dependencies([each for each in combined if each is not None]):
            return tf.cond(self._is_due(), lambda: done(step), lambda: done(skip))

    def _is_due(self) -> Any:
        return tf.equal(self._passes.read_value() % self._options.passes_per_step, 0)

    def _add(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        if not self._options.sparse_as_dense and any(map(is_sparse, gradients)):
            raise ValueError(
                "backward_passes_per_step > 1 cannot add up IndexedSlices; set sparse_as_dense=True"
            )
        if self._passes is None:
            self._passes = _zeros([], tf.int64)
        additions = []
        for gradient, variable in zip(gradients, map(underlying, variables)):
            if gradient is None:
                continue
            if id(variable) not in self._totals:
                self._totals[id(variable)] = variable, _zeros(variable.shape, gradient.dtype)
            additions.append(
                self._totals[id(variable)][1].assign_add(tf.convert_to_tensor(gradient))
            )
        return additions

    def _drain(
        self, routes: list[Route | None], totals: list[Any], variables: Sequence[Any]
    ) -> list[Any]:
        sums = [None if total is None else total.read_value() for total in totals]
        divisor = self._options.passes_per_step if self._options.average_passes else 1
        followed = self._reducer.follow(routes, sums, variables)
        reduced = [divided(tensor, divisor) for tensor in followed if tensor is not None]
        with tf.control_dependencies(reduced):
            resets = [t.assign(tf.zeros(t.shape, t.dtype)) for t in totals if t is not None]
        with tf.control_dependencies(resets):
            return list(map(tf.identity, reduced))


def _zeros(shape: Any, dtype: Any) -> Any:
    return zeros(shape, dtype, "ringfuse_accumulator")
