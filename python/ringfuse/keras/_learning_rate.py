"""Callbacks that set the learning rate."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from .._comm.world import rank, size
from ._callback import Callback
from ._framework import backend, number_in
from ._wrapping import variables_of

# By model: the epochs that an elastic job did before the one that its `fit` calls 0.
earlier_epochs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _rate_of(optimizer: Any) -> float:
    return number_in(optimizer.learning_rate)


def _velocities(optimizer: Any) -> list[Any]:
    """The slots of SGD and RMSprop that hold past steps, learning rate and all."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not any(kind.__name__ in ("SGD", "RMSprop") for kind in type(optimizer).__mro__):
        return []
    if hasattr(optimizer, "get_slot"):  # From `keras.optimizers.legacy`.
        return [each for each in variables_of(optimizer) if each.name.endswith("/momentum:0")]
    slots = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [slot for slot in slots if slot is not None] if optimizer.momentum else []


class LearningRateScheduleCallback(Callback):
    """From `start_epoch` to before `end_epoch`, sets the rate to `initial_lr * multiplier(epoch)`.

    A constant multiplier m means `m ** (epoch - start_epoch)`. Without `staircase` the rate changes
    at every batch, and the epoch has a fraction.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.multiplier = (
            multiplier if callable(multiplier) else lambda e: multiplier ** (e - start_epoch)
        )
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._steps = self._epoch_of_fit = 0
        self._is_first_batch = True
        self._scale_velocities: Callable[[float], object] | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._scale_velocities = None
        self._steps = self.steps_per_epoch or self.params.get("steps") or 0
        if not self._steps and self.params.get("samples") and self.params.get("batch_size"):
            self._steps = self.params["samples"] // self.params["batch_size"]
        if not self._steps and not self.staircase:
            raise ValueError(
                f"the number of steps in an epoch is unknown: give steps_per_epoch to fit() or to "
                f"{type(self).__name__}"
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_of_fit, self._is_first_batch = epoch, True

    @property
    def _epoch(self) -> int:
        return self._epoch_of_fit + earlier_epochs.get(self.model, 0)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        is_first, self._is_first_batch = self._is_first_batch, False  # Not 0 in a resumed epoch.
        if self._epoch < self.start_epoch or ended or (self.staircase and not is_first):
            return
        epoch = self._epoch if self.staircase else self._epoch + batch / self._steps
        optimizer = self.model.optimizer
        old, new = _rate_of(optimizer), float(self.initial_lr * self.multiplier(epoch))
        optimizer.learning_rate = new
        if self.momentum_correction and old not in (0, new):
            self._correct_momentum(new / old)

    def _correct_momentum(self, factor: float) -> None:
        """Scales the velocities, since a traced step would not see a change to `momentum`."""
        if self._scale_velocities is None and (slots := _velocities(self.model.optimizer)):
            self._scale_velocities = backend().multiplier_of(slots)
        if self._scale_velocities is not None:
            self._scale_velocities(factor)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = _rate_of(self.model.optimizer)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate a batch at a time, from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            return (1 + (epoch + 1 / self._steps) * (size() - 1) / warmup_epochs) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and self._epoch + 1 == self.end_epoch and rank() == 0:
            rate = _rate_of(self.model.optimizer)
            print(f"\nEpoch {self.end_epoch}: finished gradual learning rate warmup to {rate:g}.")
