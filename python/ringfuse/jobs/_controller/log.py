"""A job's log, and the metrics in it."""

from __future__ import annotations

import contextlib
import math
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..._launch.output import Lines

_LONGEST_LINE = 1 << 14
# What the debugger prints for `save_scalar(sm_metric=True)`.
_OWN_METRIC_START = b"ringfuse metric "
_OWN_METRIC = re.compile(_OWN_METRIC_START.decode() + r"(scalar/.+)=(\S+)")


class Log:
    def __init__(
        self,
        path: Path,
        definitions: Sequence[Mapping[str, str]],
        on_metric: Callable[[str, float, float], None],
    ) -> None:
        self._path = path
        self._gap = b""  # The warning that is due once the disk has room again.
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._patterns = [(each["Name"], re.compile(each["Regex"])) for each in definitions]
        self._on_metric = on_metric
        self._lock = threading.Lock()
        self._lines = Lines()
        self._unfinished: dict[tuple[object, str], bytes] = {}

    def say(self, message: str) -> None:
        with self._lock:
            self._write(self, "ringfuse: ", os.fsencode(f"{message}\n"))

    def add(self, source: object, tag: str, text: bytes) -> None:
        with self._lock:
            self._write((source, tag), tag, text)
            if self._patterns or _OWN_METRIC_START in text or self._unfinished.get((source, tag)):
                *lines, rest = re.split(rb"[\r\n]", self._unfinished.get((source, tag), b"") + text)
                self._unfinished[source, tag] = rest[:_LONGEST_LINE]
                for line in lines:
                    self._measure(tag, line)

    def flush(self) -> None:
        """Takes each process's last line as it is."""
        with self._lock:
            for (_, tag), line in self._unfinished.items():
                self._measure(tag, line)
            self._unfinished.clear()

    def _write(self, source: object, tag: str, text: bytes) -> None:
        try:
            os.write(self._descriptor, self._gap + self._lines.format(source, tag.encode(), text))
            self._gap = b""
        except OSError as error:  # A full disk is no reason to stop training.
            warning = (
                f"\nringfuse: Warning: some lines are missing from {self._path}: {error.strerror}\n"
            )
            self._gap = os.fsencode(warning)

    def _measure(self, tag: str, line: bytes) -> None:
        text = line[:_LONGEST_LINE].decode(errors="replace")
        found = [(own[1], own[2])] if (own := _OWN_METRIC.search(text)) else []
        for name, pattern in self._patterns:
            # A pattern may name a rank's tag, as SageMaker's see it too.
            if text and (match := pattern.search(text) or pattern.search(tag + text)):
                found.append((name, match[1]))
        for name, number in found:
            with contextlib.suppress(TypeError, ValueError):
                if math.isfinite(value := float(number)):
                    self._on_metric(name, value, time.time())
