"""Readers of a profile's events, with SageMaker's names. Their times are in microseconds."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._storage.runs import location
from .._storage.store import Store, join
from ._events import Event, parse_events
from ._format import EVENTS, SAMPLES
from ._profile import host_files
from ._samples import SystemEvent, parse_lines

_EVENT_FILE = re.compile(r"\d+/(\d+)_(.+\.json)")


class TimeUnits(enum.Enum):
    SECONDS = 1
    MILLISECONDS = 2
    MICROSECONDS = 3
    NANOSECONDS = 4


def _in_microseconds(unit: TimeUnits, *times: float) -> list[float]:
    if not isinstance(unit, TimeUnits):
        raise TypeError(f"unit must be one of TimeUnits, such as TimeUnits.SECONDS, not {unit!r}")
    if unit is TimeUnits.NANOSECONDS:
        return [time / 1000 for time in times]
    return [time * 1000 ** (TimeUnits.MICROSECONDS.value - unit.value) for time in times]


class FrameworkEvent(NamedTuple):
    event_name: str
    event_phase: str  # "step", "phase", "loader", "operator" or "collective".
    start_time: int
    end_time: int
    duration: int
    node_id: str
    pid: int  # The rank.
    tid: int
    event_args: dict[str, Any]


class _Reader:
    def __init__(self, trial_path: str, use_in_memory_cache: bool = False) -> None:
        """smdebug's cache changes no result, and these readers have none."""
        self._run = location("the profile's path", trial_path)
        self._series: list[list[tuple[int, str]]] = []  # Of files that follow each other in time.
        self.refresh_event_file_list()

    def refresh_event_file_list(self) -> None:
        raise NotImplementedError

    def get_timestamp_of_first_available_file(self) -> int:
        return min((files[0][0] for files in self._series), default=0)

    def _contents(self, start: float, end: float) -> Iterator[bytes]:
        for files in self._series:
            for (first, uri), (following, _) in zip(files, [*files[1:], (float("inf"), "")]):
                if first <= end and following > start:
                    yield Store().read_at_once(uri)

    def _last_contents(self) -> Iterator[bytes]:
        return (Store().read_at_once(files[-1][1]) for files in self._series)


class SystemMetricsReader(_Reader):
    def refresh_event_file_list(self) -> None:
        hosts = host_files(self._run, SAMPLES).values()
        self._series = [[(1_000_000 * minute, uri) for minute, uri in files] for files in hosts]

    def get_timestamp_of_latest_available_file(self) -> int:
        """Of its last event, so that a range which ends there has all of them."""
        times = (each.timestamp for data in self._last_contents() for each in parse_lines(data)[0])
        return max((int(1e6 * time) + 1 for time in times), default=0)

    def get_events(
        self,
        start_time: float,
        end_time: float,
        unit: TimeUnits = TimeUnits.MICROSECONDS,
        event_type: str | None = None,
    ) -> list[SystemEvent]:
        start, end = _in_microseconds(unit, start_time, end_time)
        chosen = [
            event
            for data in self._contents(start, end)
            for event in parse_lines(data)[0]
            if start <= 1e6 * event.timestamp <= end and event_type in (None, event.type)
        ]
        return sorted(chosen, key=lambda event: event.timestamp)


class AlgorithmMetricsReader(_Reader):
    def refresh_event_file_list(self) -> None:
        series: dict[str, list[tuple[int, str]]] = {}
        for name in Store().find(folder := join(self._run, EVENTS)):
            if match := _EVENT_FILE.fullmatch(name):
                series.setdefault(match[2], []).append((int(match[1]), join(folder, name)))
        self._series = list(map(sorted, series.values()))

    def get_timestamp_of_latest_available_file(self) -> int:
        """Of the end of its last event."""
        events = (each for data in self._last_contents() for each in parse_events(data))
        return max((int(each["ts"] + each["dur"]) for each in events), default=0)

    def get_events(
        self, start_time: float, end_time: float, unit: TimeUnits = TimeUnits.MICROSECONDS
    ) -> list[FrameworkEvent]:
        """Those that overlap the range."""
        events = self._events(*_in_microseconds(unit, start_time, end_time))
        return [
            FrameworkEvent(
                *(each["name"], each["cat"], each["ts"], each["ts"] + each["dur"], each["dur"]),
                *(each["host"], each["pid"], each["tid"], each["args"]),
            )
            for each in sorted(events, key=lambda each: each["ts"])
        ]

    def _events(self, start: float, end: float) -> Iterator[Event]:
        for data in self._contents(start, end):
            for each in parse_events(data):
                if each["ts"] <= end and each["ts"] + each["dur"] >= start:
                    yield each
