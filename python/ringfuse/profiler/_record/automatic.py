"""Profiling with no script change. It begins when a process imports a framework or joins a job."""

from __future__ import annotations

import functools
import importlib
import sys

from ..._comm import observers
from ..._core import Communicator
from .._config import LaunchSpec, say
from .recorder import Recorder


@functools.cache
def _recorder() -> Recorder:
    observers.recorder = recorder = Recorder(LaunchSpec())
    return recorder


def on_import(name: str) -> None:
    """`name` is a framework's module."""
    try:
        recorder = _recorder()
        if name in ("torch", "tensorflow"):
            importlib.import_module(f".on_{name}", __package__).watch(recorder)
        else:
            importlib.import_module(".on_keras", __package__).watch(recorder, sys.modules[name])
    except Exception as error:
        say(f"the steps of {name} are not profiled, and training goes on: {error!r}")


def on_init(communicator: Communicator, began: float) -> None:
    _recorder().attach(communicator, began)
