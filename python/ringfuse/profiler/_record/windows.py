"""The stretches of steps or of time in which more is recorded."""

from __future__ import annotations

import collections
import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .._config import LOADER, OPERATORS, PYTHON, Settings, Window
from .._events import LOADER as LOADER_ROW
from .._events import OF_OPERATORS, OF_STEPS, Event, event
from .journal import Journal
from .python import Function, around_cprofile, profile_python

# Traces a framework's operators into a folder, and at the end adds them to the list.
Tracer = Callable[[Path, list[Event]], contextlib.AbstractContextManager[None]]

_MOST_OPERATORS = 50


def own_times(events: Sequence[Event]) -> list[tuple[str, str, int, float]]:
    """Each operator's name, device, calls and seconds outside the operators that it called."""
    calls = collections.Counter[tuple[str, str]]()
    seconds = collections.defaultdict[tuple[str, str], float](float)
    callers: list[tuple[object, float, tuple[str, str]]] = []
    for each in sorted(events, key=lambda each: (each["tid"], each["ts"], -each["dur"])):
        while callers and (callers[-1][0] != each["tid"] or callers[-1][1] <= each["ts"]):
            callers.pop()
        key = each["name"], each["args"]["device"]
        calls[key] += 1
        seconds[key] += each["dur"] / 1e6
        if callers:
            seconds[callers[-1][2]] -= each["dur"] / 1e6
        callers.append((each["tid"], each["ts"] + each["dur"], key))
    return sorted(((*key, calls[key], seconds[key]) for key in calls), key=lambda row: -row[3])


class Windows:
    def __init__(self, about: dict[str, Any], note: Callable[[str], None]) -> None:
        self._about, self._note = about, note
        self.framework: tuple[str, Tracer | None] = "python", None  # The one that takes the steps.
        self.forget()

    def forget(self) -> None:
        self.on_load: Callable[[str, float], None] | None = None
        self._starts: dict[tuple[str, Window], float] = {}
        self._open: dict[tuple[str, Window], contextlib.ExitStack] = {}

    @property
    def are_open(self) -> bool:
        return bool(self._open)

    def turn(self, step: int, settings: Settings, journal: Journal) -> bool:
        """Call it as a step begins. Returns whether any window is open, or yet to open."""
        due, has_more = [], False
        self._about["framework"] = self.framework[0]
        for key in settings.windows.items():
            window = key[1]
            now = time.time() if window.is_by_time else step
            start = self._starts.setdefault(key, now if window.start is None else window.start)
            has_more |= now < start + window.length
            if start <= now < start + window.length:
                due.append(key)
        if any(name in (OPERATORS, PYTHON) for name, _ in (*due, *self._open)):
            journal.unusual.add(step)
        self.close(due)
        for key in due:
            if key not in self._open:
                self._open[key] = stack = contextlib.ExitStack()
                with self._or_note(key[0]):
                    stack.enter_context(self._recording(*key, step, journal))
        return has_more

    def close(self, but: Sequence[tuple[str, Window]] = ()) -> None:
        for key in reversed([key for key in self._open if key not in but]):
            with self._or_note(key[0]):
                self._open.pop(key).close()

    def give_way(self, name: str, start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Ends that window's recording before the script starts a profiler of the same kind."""
        for key in [key for key in self._open if key[0] == name]:
            with self._or_note(name):
                self._open[key].close()
        return start(*args, **kwargs)

    @contextlib.contextmanager
    def _or_note(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note(f"{name} recorded nothing: {error}")

    @contextlib.contextmanager
    def _recording(self, name: str, window: Window, step: int, journal: Journal) -> Iterator[None]:
        framework, tracer = self.framework
        root, own = journal.folder / "framework" / framework, f"{journal.worker}/step-{step}"
        if name == OPERATORS:
            if tracer is None:
                raise ValueError("only PyTorch and TensorFlow have operators")
            (folder := root / "detailed_profiling" / own).mkdir(parents=True, exist_ok=True)
            with tracer(folder, operators := list[Event]()):
                yield
            journal.events[OF_OPERATORS].extend(operators)
            self._about["operators"] = own_times(operators)[:_MOST_OPERATORS]
        elif name == PYTHON:
            (folder := root / window.profiler / own).mkdir(parents=True, exist_ok=True)
            profile = profile_python(window, folder, functions := list[Function]())
            with profile, around_cprofile(partial(self.give_way, name)):
                yield
            self._about["functions"] = functions
        elif name == LOADER:

            def on_load(name: str, began: float) -> None:
                if re.search(window.pattern, name, re.IGNORECASE):
                    times = journal.epoch + began, journal.epoch + time.monotonic()
                    journal.events[OF_STEPS].append(event(name, "loader", LOADER_ROW, *times))

            self.on_load = on_load
            yield
            self.on_load = None
        else:  # Every window has the phases and the collectives.
            yield
