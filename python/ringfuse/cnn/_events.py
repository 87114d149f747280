"""The reference model's event files, for TensorBoard."""

from __future__ import annotations

import os

from .._storage.event_file import EventFile

_SECONDS_BETWEEN_POINTS = 0.5


class Events:
    def __init__(self, folder: str | os.PathLike[str], batch_size: int) -> None:
        self._file = EventFile(folder)
        self._batch_size = batch_size
        self._losses: list[float] = []
        self._seconds_logged = self._seconds = 0.0

    def add_step(self, step: int, loss: float, seconds: float) -> None:
        """`seconds` counts from the start of training."""
        self._losses.append(loss)
        self._seconds = seconds
        if seconds - self._seconds_logged >= _SECONDS_BETWEEN_POINTS:
            self._log_steps(step)

    def add_accuracy(self, step: int, accuracy: float) -> None:
        if self._losses:
            self._log_steps(step)
        self._log(step, accuracy=accuracy)

    def close(self) -> None:
        self._file.close()

    def _log_steps(self, step: int) -> None:
        count = len(self._losses)
        speed = count * self._batch_size / (self._seconds - self._seconds_logged)
        self._log(step, loss=sum(self._losses) / count, images_per_second=speed)
        self._losses, self._seconds_logged = [], self._seconds

    def _log(self, step: int, **scalars: float) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._file.add(step, values)
