"""Profiling with no script change. It begins when a process imports a framework or joins a job."""

from __future__ import annotations

import importlib
import sys
import time

from .. import _profiling
from .._core import Communicator
from ._config import Orders, say
from ._recorder import Recorder

_imported_by = 0.0


def _recorder() -> Recorder:
    if _profiling.recorder is None:
        _profiling.recorder = Recorder(Orders())
    return _profiling.recorder


def on_import(name: str, began: float) -> None:
    """`name` is a framework's module, whose import `began` at that monotonic time."""
    global _imported_by
    try:
        recorder, now = _recorder(), time.monotonic()
        recorder.about["imports"] += now - max(began, _imported_by)
        _imported_by = now
        if name in ("torch", "tensorflow"):
            importlib.import_module(f"._on_{name}", __package__).watch(recorder)
        else:
            importlib.import_module("._on_keras", __package__).watch(recorder, sys.modules[name])
    except Exception as error:
        say(f"the steps of {name} are not profiled, and training goes on: {error!r}")


def on_join(communicator: Communicator, began: float) -> None:
    _recorder().attach(communicator, began)
