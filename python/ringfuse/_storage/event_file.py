"""Writes one of TensorBoard's event files."""

from __future__ import annotations

import os
import socket
import time
from typing import Any

from .._base.optional import require


def load_tensorboard() -> tuple[Any, Any]:
    # Not `tensorboard.summary.Writer`, which would import all of TensorFlow to open a file.
    records = require("tensorboard.summary.writer.record_writer", "Logging to TensorBoard")
    events = require("tensorboard.compat.proto.event_pb2", "Logging to TensorBoard")
    return records.RecordWriter, events.Event


class EventFile:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        record_writer, self._event = load_tensorboard()
        os.makedirs(folder, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._writer = record_writer(open(os.path.join(folder, name), "ab"))  # noqa: SIM115
        self._write(wall_time=time.time(), file_version="brain.Event:2")

    def add(self, step: int, values: list[dict[str, Any]], when: float | None = None) -> None:
        """Each value has the fields of a `Summary.Value`."""
        self._write(wall_time=when or time.time(), step=step, summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: object) -> None:
        self._writer.write(self._event(**fields).SerializeToString())
        self._writer.flush()
