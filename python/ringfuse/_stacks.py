"""Tells stall reports and `ringfuse inspect` where this rank's program is."""

from __future__ import annotations

import sys
import sysconfig
import threading
import traceback
from pathlib import Path

from ._core import Communicator, Witness

_PACKAGE = str(Path(__file__).parent)
_MOST_FRAMES = 40


def offer_stacks(communicator: Communicator) -> None:
    """A thread sleeps until it is asked, and ends with the communicator."""
    witness = communicator.witness()
    threading.Thread(target=_serve, args=(witness,), name="ringfuse-stacks", daemon=True).start()


def _serve(witness: Witness) -> None:
    while witness.await_stack_request():
        witness.offer_stack(*(text.encode(errors="replace") for text in _place_and_stack()))


def _place_and_stack() -> tuple[str, str]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return "", ""
    stack = traceback.extract_stack(frame, _MOST_FRAMES)
    shown = [each for each in stack if not each.filename.startswith(_PACKAGE)] or stack
    own = [each for each in shown if not _is_of_a_library(each.filename)] or shown
    place = f"{Path(own[-1].filename).name}:{own[-1].lineno} in {own[-1].name}"
    return place, "".join(traceback.format_list(shown))


def _is_of_a_library(path: str) -> bool:
    return path.startswith((sysconfig.get_path("stdlib"), "<frozen")) or "-packages/" in path
