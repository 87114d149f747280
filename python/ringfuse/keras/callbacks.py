"""The callbacks of `horovod.tensorflow.keras`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._comm.objects import allgather_object
from .._comm.process_sets import call_on_reset
from .._comm.world import rank, size
from ._callback import Callback
from ._framework import backend, is_keras_3, keras
from ._learning_rate import LearningRateScheduleCallback, LearningRateWarmupCallback
from ._wrapping import optimizers_of, variables_of

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(Callback):
    """Gives every rank the root's weights and optimizer state.

    It does so before training, for what exists by then, and again after the first batch.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank, self.device = root_rank, device
        self.broadcast_done = False
        call_on_reset(self._broadcast_again)
        self._local = {id(variable): variable for variable in local_variables or ()}

    def register_local_var(self, var: Any) -> None:
        """Leaves this variable as it is."""
        self._local[id(var)] = var

    def _broadcast_again(self) -> None:
        """A new rank's callback has yet to, and would wait for the others."""
        self.broadcast_done = False

    def _weights(self) -> list[Any]:
        """Not `variables`, which in Keras 3 has the seeds: ranks should draw their own masks."""
        return [w for w in self.model.weights if hasattr(w, "assign") and id(w) not in self._local]

    def _state(self) -> list[Any]:
        return [variable for each in optimizers_of(self.model) for variable in variables_of(each)]

    def on_train_begin(self, logs: Any = None) -> None:
        if self.broadcast_done or size() == 1:
            return
        optimizer = self.model.optimizer
        if is_keras_3(optimizer):  # The root may have restored one, with another loss scale.
            built = allgather_object(optimizer.built, "broadcast.built")
            if built[self.root_rank] and not optimizer.built and self.model.built:
                optimizer.build(self.model.trainable_variables)
        groups = [[], self._state()]
        with contextlib.suppress(ValueError):  # Keras 2 refuses to list what is yet to be built.
            groups[0] = self._weights()
        counts = allgather_object([len(group) for group in groups], "broadcast.counts")
        for group, on_each_rank in zip(groups, zip(*counts)):
            if len(set(on_each_rank)) == 1:
                backend().broadcast_variables(group, self.root_rank, self.device)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.broadcast_done:
            return
        variables = self._weights() + self._state()
        counts = allgather_object(len(variables), "broadcast.counts")
        if len(set(counts)) > 1:
            raise ValueError(
                f"the ranks' models and optimizers differ: they have {counts} variables, and this "
                f"is rank {rank()}"
            )
        backend().broadcast_variables(variables, self.root_rank, self.device)
        self.broadcast_done = True


class MetricAverageCallback(Callback):
    """Averages the logs over the ranks at the end of each epoch, for the callbacks after it."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def must_precede(self, other: Any) -> bool:
        """Such as `EarlyStopping`, which would decide differently on each rank."""
        return hasattr(other, "monitor")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        arrays = {key: _as_array(value) for key, value in (logs or {}).items()}
        numbers = {key: array for key, array in arrays.items() if array.dtype.kind in "fiu"}
        everyone = allgather_object(numbers, "metrics")
        for key in numbers:
            mean = np.mean([each[key] for each in everyone if key in each], 0, np.float64)
            logs[key] = mean if mean.ndim else float(mean)


def _as_array(value: Any) -> Any:
    if hasattr(keras, "ops") and keras.ops.is_tensor(value):
        return keras.ops.convert_to_numpy(value)
    return np.asarray(value)


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keeps only the best model, at a `filepath` that is set before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        acceptable = "unset.weights.h5" if save_weights_only else "unset.keras"
        super().__init__(acceptable, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self.filepath is None:
            raise ValueError("set the filepath attribute of BestModelCheckpoint before training")
        super().on_train_begin(logs)
