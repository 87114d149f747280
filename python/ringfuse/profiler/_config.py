"""The profiler's settings, from a `ProfilerConfig` that may change while the job runs."""

from __future__ import annotations

import json
import os
import re
import socket
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._base.documents import load_json, read_json, refuse_repeats
from .._base.environment import PROFILE_VARIABLE
from .._base.spelling import nearest
from .._base.values import checked_patterns, flag, whole_number

PATH_VARIABLE = "SMPROFILER_CONFIG_PATH"
OPERATORS, LOADER, PYTHON, HOROVOD, SMDDP = WINDOWS = (
    "DetailedProfilingConfig",
    "DataloaderProfilingConfig",
    "PythonProfilingConfig",
    "HorovodProfilingConfig",
    "SMDataParallelProfilingConfig",
)
_FIELDS = (
    *("S3OutputPath", "LocalPath", "DisableProfiler"),
    *("ProfilingIntervalInMilliseconds", "ProfilingParameters"),
)
_ROTATION = ("RotateMaxFileSizeInBytes", "RotateFileCloseIntervalInSeconds")
_BY_STEP = ("StartStep", "NumSteps")
_BY_TIME = ("StartTimeInSecSinceEpoch", "DurationInSeconds", "Duration")
_OPTIONS = ("MetricsRegex", "ProfilerName", "cProfileTimer")
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 100, 60_000
_TEXT_OR_TRAILING_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|,(?=\s*[}\]])')


@dataclass(frozen=True)
class Window:
    start: float | None = None  # A step or a time. None is whenever the window is first seen.
    length: float = 1
    is_by_time: bool = False
    pattern: str = ".*"
    profiler: str = "cprofile"
    timer: str = "total_time"


@dataclass(frozen=True)
class Settings:
    is_on: bool = True
    interval: float = 0.5
    file_bytes: int = 10 << 20
    file_seconds: int = 60
    windows: Mapping[str, Window] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


def say(message: str) -> None:
    print(f"ringfuse profiler: {message}", file=sys.stderr, flush=True)


def host_name() -> str:
    return os.environ.get("SM_CURRENT_HOST") or socket.gethostname()


def _checked(where: str, given: Any, keys: Iterable[str]) -> dict[str, Any]:
    """Keys match in any letter case. An object may be given as text, as the SDK writes it."""
    if isinstance(given, str):
        try:
            given = load_json(_TEXT_OR_TRAILING_COMMA.sub(r"\1", given.strip() or "{}"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(given := {} if given is None else given, Mapping):
        raise ValueError(f"{where} must be an object, not {given!r}")
    known = {key.lower(): key for key in keys}
    for key in given:
        if key.lower() not in known:
            raise ValueError(f"{where} has no key {key!r}{nearest(key, known.values())}")
    refuse_repeats(known[key.lower()] for key in given)
    return {known[key.lower()]: value for key, value in given.items() if value is not None}


def _choice(where: str, given: Any, *choices: str) -> str:
    if (text := str(given).strip().lower()) not in choices:
        raise ValueError(f"{where} must be one of {', '.join(choices)}, not {given!r}")
    return text


def _seconds(where: str, given: Any) -> float:
    if not re.fullmatch(r"\d{1,11}(\.\d*)?", str(given).strip()):
        raise ValueError(f"{where} must be a number of seconds, not {given!r}")
    return float(given)


def _window(name: str, values: Mapping[str, Any]) -> Window:
    start: float | None
    length: float
    if is_by_time := not values.keys().isdisjoint(_BY_TIME):
        start, *lengths = (
            _seconds(f"{name}.{key}", values[key]) if key in values else None for key in _BY_TIME
        )
        if len(set(filter(None, lengths))) > 1:
            raise ValueError(f"{name} has a Duration and a DurationInSeconds that differ")
        length = next(filter(None, lengths), 1.0)
    else:
        start = values.get("StartStep")
        start = None if start is None else whole_number(f"{name}.StartStep", start, 0)
        length = whole_number(f"{name}.NumSteps", values.get("NumSteps", 1), 1)
    [pattern] = checked_patterns([str(values.get("MetricsRegex", ".*"))])
    profiler, timer = values.get("ProfilerName", "cprofile"), values.get("cProfileTimer", "default")
    timers = "total_time", "cpu_time", "off_cpu_time", "default"
    return Window(
        start,
        length,
        is_by_time,
        pattern,
        _choice(f"{name}.ProfilerName", profiler, "cprofile", "pyinstrument"),
        _choice(f"{name}.cProfileTimer", timer, *timers),
    )


def parse(given: Any) -> Settings:
    """Raises a `ValueError` that names what is wrong."""
    body = _checked("ProfilerConfig", given, _FIELDS)
    keys = (*WINDOWS, *_ROTATION, "LocalPath", "FileOpenFailThreshold")
    values = _checked("ProfilingParameters", body.get("ProfilingParameters"), keys)
    windows, warnings = {}, []
    for name in filter(values.__contains__, WINDOWS):
        fields = _checked(name, values[name], (*_BY_STEP, *_BY_TIME, *_OPTIONS))
        if fields.keys() & _BY_STEP and fields.keys() & _BY_TIME:
            warnings.append(f"{name} is off, since it gives a window both by step and by time")
        else:
            windows[name] = _window(name, fields)
    if values.keys().isdisjoint((HOROVOD, SMDDP)):  # It costs next to nothing.
        windows[HOROVOD] = Window(13, 10)
    interval, size, seconds = "ProfilingIntervalInMilliseconds", *_ROTATION
    milliseconds = whole_number(interval, body.get(interval, 500), _SHORTEST_INTERVAL)
    if milliseconds > _LONGEST_INTERVAL:
        raise ValueError(f"{interval} must be at most {_LONGEST_INTERVAL}")
    return Settings(
        not flag("DisableProfiler", body.get("DisableProfiler", False)),
        milliseconds / 1000,
        whole_number(size, values.get(size, Settings.file_bytes), 1),
        whole_number(seconds, values.get(seconds, Settings.file_seconds), 1),
        windows,
        tuple(warnings),
    )


class LaunchSpec:
    """Where to write, and the settings as they are now."""

    def __init__(self, text: str | None = None, warns: bool = False) -> None:
        given = json.loads(text or os.environ[PROFILE_VARIABLE])
        self.run: str = given["run"]
        self.settings = parse(given["config"])
        self._path: str | None = given["path"]
        self._stamp: object = None
        self._warns = warns
        self.refresh()

    def refresh(self) -> bool:
        """Returns whether the settings have changed."""
        if not self._path:
            return False
        before = self.settings
        try:
            status = os.stat(self._path)
            if (stamp := (status.st_mtime_ns, status.st_size, status.st_ino)) == self._stamp:
                return False
            self._stamp = stamp
            self.settings = parse(read_json(self._path))
        except OSError:  # An editor is replacing it, or this host does not have it.
            return False
        except ValueError as error:
            if self._warns:
                say(f"{error}. The earlier settings hold")
        for warning in self.settings.warnings:
            if self._warns and warning not in before.warnings:
                say(warning)
        return self.settings != before
