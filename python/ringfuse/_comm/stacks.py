"""Tells stall reports and `ringfuse inspect` where this rank's program is."""

from __future__ import annotations

import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import FrameType

from .._core import Communicator, RankState

_PACKAGE = str(Path(__file__).parents[1])
_MOST_FRAMES = 40


def offer_stacks(communicator: Communicator) -> None:
    """A thread sleeps until it is asked, and ends with the communicator."""
    rank_state = communicator.rank_state()
    threading.Thread(target=_serve, args=(rank_state,), name="ringfuse-stacks", daemon=True).start()


def _serve(rank_state: RankState) -> None:
    while rank_state.await_stack_request():
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        texts = ("", "") if frame is None else _place_and_stack(frame)
        del frame  # It would keep the program's variables alive.
        rank_state.offer_stack(*(text.encode(errors="replace") for text in texts))


def _place_and_stack(frame: FrameType) -> tuple[str, str]:
    stack = traceback.extract_stack(frame, _MOST_FRAMES)
    shown = [each for each in stack if not each.filename.startswith(_PACKAGE)] or stack
    own = [each for each in shown if is_programs_own(each.filename)] or shown
    place = f"{Path(own[-1].filename).name}:{own[-1].lineno} in {own[-1].name}"
    return place, "".join(traceback.format_list(shown))


def is_programs_own(path: str) -> bool:
    libraries = _PACKAGE, sysconfig.get_path("stdlib"), "<frozen"
    return not path.startswith(libraries) and "-packages/" not in path
