"""Starting and stopping a timeline, and adding the program's own spans to it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from .._core import encode_name
from . import observers, world

_PHASES = {
    "data": observers.DATA,
    "forward": observers.FORWARD,
    "backward": observers.BACKWARD,
    "optimizer": observers.OPTIMIZER,
}


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Records all ranks into the Chrome trace at rank 0's `file_path`. Every rank calls it.

    The same path again changes nothing; another path ends the running timeline first.
    """
    path = os.fsencode(file_path)
    if b"\0" in path:
        raise ValueError(f"the timeline's path {file_path!r} holds a null character")
    world.communicator().start_timeline(path, bool(mark_cycles))


def stop_timeline() -> None:
    """Returns once the file is complete. Every rank calls it; harmless with no timeline."""
    world.communicator().stop_timeline()


def span(name: str) -> contextlib._GeneratorContextManager[None]:
    """Shows a block, or a function that it decorates, in the timeline if one is running.

    For the profiler, "data", "forward", "backward" and "optimizer" also mark that phase of a step.
    """
    return _span(encode_name(name), _PHASES.get(name))


@contextlib.contextmanager
def _span(name: bytes, phase: int | None) -> Iterator[None]:
    running, recorder = world.current, observers.recorder
    if recorder is not None and phase is not None:
        recorder.enter(phase)
    if running is not None:
        running.begin_span(name)
    try:
        yield
    finally:
        if running is not None:
            running.end_span()
        if recorder is not None and phase is not None:
            recorder.enter(observers.OTHER)
