"""Elastic training for Keras, with the interface of `horovod.tensorflow.keras.elastic`."""

from __future__ import annotations

import operator
from typing import Any

from ..elastic import run
from ..elastic._variables import VariableState
from . import _resuming
from ._callback import Callback
from ._framework import backend
from ._learning_rate import earlier_epochs
from ._wrapping import optimizers_of, variables_of

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class KerasState(VariableState):
    """A built model, its optimizers or the one given, and the values of the other keywords."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("the model must be built first: call it, or its build(input_shape)")
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        if self.optimizer is not None:
            _build(self.optimizer, model.trainable_variables)
        super().__init__(**kwargs)

    def _list(self) -> list[Any]:
        optimizers = filter(None, [self.optimizer, *optimizers_of(self.model)])
        found = [*self.model.weights, *(v for each in optimizers for v in _state_of(each))]
        found += self._given_variables()
        return list({id(each): each for each in found if hasattr(each, "assign")}.values())

    def _live_objects(self) -> list[Any]:
        optimizers = filter(None, [self.optimizer, *optimizers_of(self.model)])
        return [self.model, *optimizers, *super()._live_objects()]

    def _read(self, variables: list[Any]) -> list[Any]:
        return list(backend().copy_values(variables))

    def _broadcast(self, variables: list[Any]) -> None:
        backend().broadcast_variables(variables, 0, "")


def _build(optimizer: Any, variables: list[Any]) -> None:
    """A new rank needs variables for the survivors' moments to go to."""
    if hasattr(optimizer, "_create_all_weights"):  # From `keras.optimizers.legacy`.
        getattr(optimizer, "inner_optimizer", optimizer)._create_all_weights(variables)
    elif not getattr(optimizer, "built", False):
        optimizer.build(variables)


def _state_of(optimizer: Any) -> list[Any]:
    """Keras 2 leaves the learning rate out of an optimizer's variables."""
    rate = getattr(optimizer, "_hyper", {}).get("learning_rate")
    return [*variables_of(optimizer), getattr(optimizer, "_learning_rate", rate)]


class CommitStateCallback(Callback):
    """Commits after that many batches, and after each epoch."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__()
        if operator.index(batches_per_commit) < 1:
            raise ValueError(f"batches_per_commit must be positive, not {batches_per_commit}")
        self.state, self.batches_per_commit = state, batches_per_commit

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches = 0  # A new rank counts from here, so all must.

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        # Keras cannot resume an epoch that has no batch left, so its last waits for its end.
        is_last = batch + 1 == self.params.get("steps") or self.model.stop_training
        if self._batches % self.batches_per_commit == 0 and not is_last:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.commit()


class _StateCallback(Callback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def must_precede(self, other: Any) -> bool:
        return isinstance(other, CommitStateCallback)


class UpdateBatchStateCallback(_StateCallback):
    """Counts an epoch's batches in `state.batch`, and resumes an epoch after them."""

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._batches = _resuming.latest_batches()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # With more ranks an epoch may have fewer batches than are done, and Keras needs one.
        steps = self.params.get("steps")
        done = min(self.state.batch, steps - 1) if steps else self.state.batch
        if done <= 0:
            return
        if self._batches is None:
            raise NotImplementedError("an epoch can be resumed only in `fit`, with eager execution")
        _resuming.skip(self._batches, done)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = batch + 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0

    def on_train_end(self, logs: Any = None) -> None:
        self._batches = None  # It holds the data.


class UpdateEpochStateCallback(_StateCallback):
    """Counts the finished epochs in `state.epoch`, which Ringfuse's schedules then follow."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        earlier_epochs[self.model] = max(self.state.epoch - epoch, 0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1

    def on_train_end(self, logs: Any = None) -> None:
        earlier_epochs.pop(self.model, None)
