"""Tells stall reports and `ringfuse inspect` where this rank's program is."""

from __future__ import annotations

import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import FrameType

from ._core import Communicator, Witness
from ._upcoming import upcoming_names

_PACKAGE = str(Path(__file__).parent)
_MOST_FRAMES = 40


def offer_stacks(communicator: Communicator) -> None:
    """A thread sleeps until it is asked, and ends with the communicator."""
    witness = communicator.witness()
    threading.Thread(target=_serve, args=(witness,), name="ringfuse-stacks", daemon=True).start()


def _serve(witness: Witness) -> None:
    while witness.await_stack_request():
        _answer(witness)


def _answer(witness: Witness) -> None:
    labels = witness.awaited_labels()
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return witness.offer_stack(b"", b"", None)
    place, stack = map(_encoded, _place_and_stack(frame))
    # With more than one, nothing says which call the program stands in.
    upcoming = _upcoming(frame, labels[0]) if len(labels) == 1 else None
    witness.offer_stack(place, stack, upcoming)


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def _place_and_stack(frame: FrameType) -> tuple[str, str]:
    stack = traceback.extract_stack(frame, _MOST_FRAMES)
    shown = [each for each in stack if not each.filename.startswith(_PACKAGE)] or stack
    own = [each for each in shown if not _is_of_a_library(each.filename)] or shown
    place = f"{Path(own[-1].filename).name}:{own[-1].lineno} in {own[-1].name}"
    return place, "".join(traceback.format_list(shown))


def _upcoming(frame: FrameType, label: str) -> list[bytes] | None:
    own = [
        each
        for each, _ in traceback.walk_stack(frame)
        if not (path := each.f_code.co_filename).startswith(_PACKAGE) and not _is_of_a_library(path)
    ]
    names = upcoming_names(own[:_MOST_FRAMES], label.partition(".")[2]) if own else None
    return None if names is None else list(map(_encoded, names))


def _is_of_a_library(path: str) -> bool:
    return path.startswith((sysconfig.get_path("stdlib"), "<frozen")) or "-packages/" in path
