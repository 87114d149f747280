"""Tells stall reports and `ringfuse inspect` where this rank's program is."""

from __future__ import annotations

import contextlib
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import FrameType

from ._core import Communicator, RankState
from ._outlook import outlook_of

_PACKAGE = str(Path(__file__).parent)
_MOST_FRAMES = 40


def offer_stacks(communicator: Communicator) -> None:
    """A thread sleeps until it is asked, and ends with the communicator."""
    rank_state = communicator.rank_state()
    threading.Thread(target=_serve, args=(rank_state,), name="ringfuse-stacks", daemon=True).start()


def _serve(rank_state: RankState) -> None:
    while rank_state.await_stack_request():
        _answer(rank_state)


def _answer(rank_state: RankState) -> None:
    labels = rank_state.awaited_labels()
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return rank_state.offer_stack(b"", b"")
    rank_state.offer_stack(*(text.encode(errors="replace") for text in _place_and_stack(frame)))
    if labels and frame.f_code.co_filename.startswith(_PACKAGE):
        frames = [each for each, _ in traceback.walk_stack(frame)]
        own = [each for each in frames if _is_own(each.f_code.co_filename)][:_MOST_FRAMES]
        # Source may be missing, edited or strange, and the diagnosis does without it.
        with contextlib.suppress(Exception):
            conditions, upcoming, knows_passes = outlook_of(own, labels[0].partition(".")[2])
            rank_state.offer_outlook(conditions, upcoming, knows_passes and len(labels) == 1)


def _place_and_stack(frame: FrameType) -> tuple[str, str]:
    stack = traceback.extract_stack(frame, _MOST_FRAMES)
    shown = [each for each in stack if not each.filename.startswith(_PACKAGE)] or stack
    own = [each for each in shown if _is_own(each.filename)] or shown
    place = f"{Path(own[-1].filename).name}:{own[-1].lineno} in {own[-1].name}"
    return place, "".join(traceback.format_list(shown))


def _is_own(path: str) -> bool:
    libraries = _PACKAGE, sysconfig.get_path("stdlib"), "<frozen"
    return not path.startswith(libraries) and "-packages/" not in path
