"""A rank's events, in files of Chrome's trace format with one event a line."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._base.documents import FORMAT_VERSION
from ._config import Settings
from ._format import EVENTS, append, hour_of

Event = dict[str, Any]
OF_STEPS, OF_OPERATORS, OF_COLLECTIVES = "pythontimeline", "model_timeline", "horovod_timeline"
STEP_PREFIX = "Step:ModeKeys."
# Rows of the trace. A framework's threads have their own numbers.
STEPS, COLLECTIVES, LOADER = range(3)
_KEYS = {"name", "cat", "ts", "dur", "pid", "tid", "args"}


def event(name: str, kind: str, row: int, begin: float, end: float, /, **args: Any) -> Event:
    """Times are in seconds since the epoch."""
    start = round(1e6 * begin)
    span = {"ts": start, "dur": round(1e6 * end) - start}
    return {"name": name, "cat": kind, "ph": "X", **span, "tid": row, "args": args}


class EventFile:
    """A series of them. Chrome's format lets an unfinished one lack its closing bracket."""

    def __init__(self, folder: Path, worker: str, suffix: str) -> None:
        self._folder, self._name = folder, f"{worker}_{suffix}.json"
        self._path: Path | None = None
        self._opened = -math.inf
        self._bytes = 0

    def add(self, events: Sequence[Event], about: Mapping[str, Any], settings: Settings) -> None:
        is_old = time.monotonic() - self._opened > settings.file_seconds
        if is_old or self._bytes > settings.file_bytes:
            self.close()
        if not events:
            return
        rank, text = about["rank"], ""
        if self._path is None:
            first = min(each["ts"] for each in events)
            self._path = self._folder / EVENTS / hour_of(first / 1e6) / f"{first}_{self._name}"
            self._opened, self._bytes = time.monotonic(), 0
            args = {"version": FORMAT_VERSION, "name": f"rank {rank}", "host": about["host"]}
            text = "[" + json.dumps({"name": "process_name", "ph": "M", "pid": rank, "args": args})
        text += "".join("\n," + json.dumps({**each, "pid": rank}) for each in events)
        self._bytes += len(text)
        append(self._path, text.encode())

    def close(self) -> None:
        if path := self._path:
            self._path = None
            append(path, b"\n]\n")


def parse_events(data: bytes) -> Iterator[Event]:
    """All the whole ones, each with its `host`."""
    host = ""
    for line in data.splitlines():
        try:
            each = json.loads(line[1:])
            if each["ph"] == "M":
                host = each["args"]["host"]
            elif each.keys() >= _KEYS:
                yield {**each, "host": host}
        except (ValueError, KeyError, TypeError):
            continue
