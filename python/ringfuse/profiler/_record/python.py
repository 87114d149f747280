"""Profiles the training thread's Python, with cProfile or pyinstrument."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._base.optional import require
from ..._capture.patching import wrap
from .._config import Window

Function = tuple[str, int, float]  # Its name, its calls and its own seconds.

_MOST_FUNCTIONS = 15
_TIMERS = {
    "cpu_time": time.thread_time,
    "off_cpu_time": lambda: time.perf_counter() - time.thread_time(),
}


def profile_python(
    window: Window, folder: Path, functions: list[Function]
) -> contextlib.AbstractContextManager[None]:
    """cProfile also adds the costliest functions to the list."""
    if sys.getprofile():
        raise ValueError("the script runs a Python profiler of its own")
    if window.profiler == "pyinstrument":
        return _pyinstrument(folder)
    return _cprofile(window.timer, folder, functions)


@contextlib.contextmanager
def around_cprofile(around: Callable[..., None]) -> Iterator[None]:
    """Wraps the start of every cProfile meanwhile."""
    import cProfile

    wrap(cProfile.Profile, "enable", around)
    try:
        yield
    finally:
        del cProfile.Profile.enable  # The original is its base class's.


@contextlib.contextmanager
def _cprofile(timer: str, folder: Path, functions: list[Function]) -> Iterator[None]:
    import cProfile

    with cProfile.Profile(_TIMERS.get(timer, time.perf_counter)) as profile:
        yield
    profile.dump_stats(folder / "python_stats")
    costliest = sorted(profile.stats.items(), key=lambda item: -item[1][2])[:_MOST_FUNCTIONS]
    for (file, line, name), (_, calls, seconds, *_) in costliest:
        functions.append((f"{name} ({Path(file).name}:{line})" if line else name, calls, seconds))


@contextlib.contextmanager
def _pyinstrument(folder: Path) -> Iterator[None]:
    pyinstrument = require("pyinstrument", "PythonProfilingConfig")
    with pyinstrument.Profiler(async_mode="disabled") as profile:
        yield
    (folder / "python_stats.html").write_text(profile.output_html(), "utf-8")
    as_json = profile.output(pyinstrument.renderers.JSONRenderer())
    (folder / "python_stats.json").write_text(as_json, "utf-8")
