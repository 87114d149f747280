"""A run that this process writes, with all that feeds it."""

from __future__ import annotations

from typing import Any

from ..._storage.event_file import load_tensorboard
from .._config import Config, from_runner, is_enabled, parse
from .recorder import Recorder, say
from .watch import Watch

# The newest last. Capture with no script change feeds the newest.
running: list[Session] = []
_automatic: Session | None = None


class Session:
    def __init__(self, config: Config) -> None:
        self.recorder = Recorder(config)
        self.watch = Watch(self.recorder)
        self.is_automatic = bool(from_runner())
        self.is_fitting = False  # Keras's callback then begins the steps.
        self.feeds: dict[type, Any] = {}


def begin(config: Config) -> Session:
    config.dry_run |= not is_enabled()
    if _automatic in running:  # The script has a hook of its own.
        _automatic.recorder.close()
    running.append(session := Session(config))
    session.recorder.on_close.append(lambda: running.remove(session))
    return session


def automatic() -> Session:
    """The run that the launcher or the job has asked for."""
    global _automatic
    if _automatic is None:
        config = parse(from_runner())
        try:
            if config.tensorboard_dir:
                load_tensorboard()
        except ImportError as error:
            say(f"{error}. The run is saved without it")
            config.tensorboard_dir = None
        _automatic = begin(config)
    return _automatic


def newest() -> Session | None:
    if not running and _automatic is None and from_runner():
        return automatic()
    return running[-1] if running else None
