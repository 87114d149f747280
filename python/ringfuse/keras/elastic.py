"""Elastic training for Keras, with the interface of `horovod.tensorflow.keras.elastic`."""

from __future__ import annotations

import operator
from typing import Any

from ..elastic import run
from ..elastic._variables import VariableState
from ._callback import Callback
from ._framework import backend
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
        return list({id(each): each for each in found if hasattr(each, "assign")}.values())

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
    """Commits after that many batches, and after each epoch. It goes after the other two."""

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


class _EndOfEpoch:
    """As `stop_training` it is true, and unlike another callback's True it may be taken back."""


class UpdateBatchStateCallback(Callback):
    """Counts an epoch's batches in `state.batch`, and shortens a resumed epoch by them."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._done_before = self.state.batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = self._done_before + batch + 1
        steps = self.params.get("steps")
        if self._done_before and steps and self.state.batch >= steps:
            self.model.stop_training = self.model.stop_training or _EndOfEpoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0
        if isinstance(self.model.stop_training, _EndOfEpoch):
            self.model.stop_training = False


class UpdateEpochStateCallback(Callback):
    """Counts the finished epochs in `state.epoch`."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1
