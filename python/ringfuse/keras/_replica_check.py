"""Stops a `fit` in which each rank would train its own model, unnoticed."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

from .._adapter import gradients
from .._adapter.reduction_log import SCALAR, ReductionLog
from .._comm.world import is_initialized, size
from ._framework import keras, number_in
from ._wrapping import has_reduced, optimizers_of

_Model = TypeVar("_Model")

_local_models: weakref.WeakSet[Any] = weakref.WeakSet()
_reducing_steps: weakref.WeakSet[Any] = weakref.WeakSet()  # Each is traced only once.


def allow_local_gradients(model: _Model) -> _Model:
    """Says that this model is meant to train on each rank's own gradients. Returns it."""
    _local_models.add(model)
    return model


def _iterations(optimizer: Any) -> float:
    return number_in(optimizer.iterations)


class ReplicaCheck(keras.callbacks.Callback):
    """It joins every list that has one of Ringfuse's callbacks."""

    _supports_tf_logs = True  # tf-keras need not wait for the logs on its account.
    _log: ReductionLog | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_settled = not is_initialized() or size() == 1 or self.model in _local_models

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._is_settled:
            self._log, self._tapes_before = ReductionLog(), gradients.tapes_used
            self._counts = [(each, _iterations(each)) for each in optimizers_of(self.model)]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        log, self._log = self._log, None
        if log is None:
            return
        is_stock = type(self.model).train_step is keras.Model.train_step
        by_optimizers = any(has_reduced(each) for each, _ in self._counts)
        # Beside a wrapped optimizer, the gradients in the log may be that one's alone.
        by_script = not is_stock and (
            gradients.tapes_used > self._tapes_before
            or log.take_largest() > SCALAR
            or (log.has_gradients and not by_optimizers)
        )
        steps_alone = any(
            not has_reduced(each) and _iterations(each) != before for each, before in self._counts
        )
        self._is_settled = (
            by_script
            or (by_optimizers and not steps_alone)
            or self.model.train_function in _reducing_steps
            or not self.model.trainable_weights
        )
        if self._is_settled:
            _reducing_steps.add(self.model.train_function)
        elif is_stock:
            self._refuse()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """A step of the script's own gets this long, as it may reduce only now and then."""
        if not self._is_settled and hasattr(self, "_counts"):
            self._refuse()

    def _refuse(self) -> None:
        raise ValueError(
            f"fit reduced no gradient for an optimizer, so the {size()} ranks would each train a "
            "model of their own. Wrap it, as in hvd.DistributedOptimizer(model.optimizer), or load "
            "the model with hvd.load_model. If you mean it, call hvd.allow_local_gradients(model)"
        )
