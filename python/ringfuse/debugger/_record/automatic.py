"""Capture with no script change, which begins when a process imports a framework."""

from __future__ import annotations

import sys

from . import sessions
from .recorder import say


def _on_torch(session: sessions.Session) -> None:
    from .on_torch import feed_of

    feed_of(session)


def _on_tensorflow() -> None:
    from .on_tensorflow import watch_tapes

    watch_tapes()


def _on_keras(name: str) -> None:
    from .on_fit import add_to_every_fit

    add_to_every_fit(keras := sys.modules[name])
    if keras.backend.backend() == "tensorflow":
        from .on_tensorflow import watch

        watch(keras)


def on_import(name: str) -> None:
    """`name` is a framework's module, or any other to watch only the allreduces."""
    try:
        if not (session := sessions.newest()) or not session.recorder.is_on:
            return
        if name == "torch":
            _on_torch(session)
        elif name == "tensorflow":
            _on_tensorflow()
        elif name.endswith("keras"):
            _on_keras(name)
    except Exception as error:
        say(f"nothing of {name} is saved, and training goes on: {error!r}")
