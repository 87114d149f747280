"""A running job's status, which several of its supervisor's threads change."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from ..._job_store.records import Record, advance


class LiveStatus:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._lock = threading.RLock()
        self._values = record.status()
        self._metrics: dict[str, dict[str, Any]] = {}
        self._unsaved = False

    def advance(self, secondary: str, message: str) -> None:
        with self._lock:
            advance(self._values, secondary, message)
            self._unsaved = True
            self.save()

    def set(self, **values: Any) -> None:
        with self._lock:
            self._values.update(values)
            self._unsaved = True

    def on_metric(self, name: str, value: float, when: float) -> None:
        self._metrics[name] = {"MetricName": name, "Value": value, "Timestamp": when}
        self.set(FinalMetricDataList=list(self._metrics.values()))

    def save(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # The disk may have room again later.
            if self._unsaved:
                self._record.write_status(self._values)
                self._unsaved = False
