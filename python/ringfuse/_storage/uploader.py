"""Sends a run to S3 from a process of its own, which finishes even if training is killed."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from .._base.environment import DEBUG_VARIABLE, PROFILE_VARIABLE
from .._base.threads import in_thread
from .mirror import Mirror
from .store import Store

_SECONDS_BETWEEN_SYNCS = 1
_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_FINISH = 120
_SECONDS_BEFORE_NOTICE = 2  # Within a launcher's default grace period.


class Upload:
    """What is written to `folder` goes to the URI."""

    def __init__(self, uri: str, module: str = __name__) -> None:
        """The process runs the `run_uploader` of `module`."""
        self.folder = tempfile.mkdtemp(prefix="ringfuse-upload-")
        program = f"import sys; from {module} import run_uploader; run_uploader(*sys.argv[1:])"
        # It inherits the mask, and so outlasts the signal with which a launcher ends the rank.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, self.folder, uri, str(os.getpid())],
                cwd="/",
                env={**os.environ, DEBUG_VARIABLE: "", PROFILE_VARIABLE: ""},
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def finish(self, closing_rank: int | None) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # It goes on without us.
            word = "-" if closing_rank is None else str(closing_rank)
            self._process.communicate(f"{word}\n".encode(), _SECONDS_TO_FINISH)


def run_uploader(
    folder: str, uri: str, parent: str, close: Callable[[str, int], None] | None = None
) -> None:
    mirror, has_warned = Mirror(Store(), Path(folder), uri), False
    last_word: Future[str] = Future()
    in_thread(_watch, int(parent), last_word, folder, uri)
    while True:
        is_last = bool(wait([last_word], _SECONDS_BETWEEN_SYNCS).done)
        try:
            mirror.sync(final=is_last)
            if is_last:
                if close and last_word.result().isdigit():
                    close(uri, int(last_word.result()))
                return shutil.rmtree(folder)
        except (OSError, ValueError) as error:
            if not has_warned:
                what = "What" if is_last else "Training goes on, and what"
                print(f"ringfuse: {error}. {what} is not stored stays in {folder}", file=sys.stderr)
            has_warned = True
            if is_last:
                return None


def _watch(parent: int, last_word: Future[str], folder: str, uri: str) -> None:
    """Waits for training to end, on a thread of its own since a pass may be stuck in the store."""
    is_told = False
    # A forked child of the training process may keep the pipe open.
    while not is_told and os.getppid() == parent:
        is_told = bool(select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0])
    last_word.set_result(sys.stdin.readline().strip() if is_told else "")
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    time.sleep(_SECONDS_BEFORE_NOTICE)  # SIGKILL may follow, and then nothing can be said.
    notice = f"ringfuse: still sending the run to {uri}. If that is cut short, it stays in {folder}"
    print(notice, file=sys.stderr)
