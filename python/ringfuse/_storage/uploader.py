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
import threading
from collections.abc import Callable
from pathlib import Path

from .._base.environment import DEBUG_VARIABLE, PROFILE_VARIABLE
from .mirror import Mirror
from .store import Store

_SECONDS_BETWEEN_SYNCS = 1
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
    while True:
        is_told = bool(select.select([sys.stdin], [], [], _SECONDS_BETWEEN_SYNCS)[0])
        word = sys.stdin.readline().strip() if is_told else ""
        # A forked child of the training process may keep the pipe open.
        is_last = is_told or os.getppid() != int(parent)
        if is_last and not word:
            _say_if_slow(folder, uri)
        try:
            mirror.sync(final=is_last)
            if close and word.isdigit():
                close(uri, int(word))
            if is_last:
                return shutil.rmtree(folder)
        except (OSError, ValueError) as error:
            if not has_warned:
                kept = f"Training goes on, and what is not stored stays in {folder}"
                print(f"ringfuse: {error}. {kept}", file=sys.stderr)
            has_warned = True
            if is_last:
                return None


def _say_if_slow(folder: str, uri: str) -> None:
    """Training has died, and SIGKILL may follow, after which nothing can be said."""
    text = f"ringfuse: still sending the run to {uri}. If that is cut short, it stays in {folder}"
    notice = threading.Timer(_SECONDS_BEFORE_NOTICE, print, [text], {"file": sys.stderr})
    notice.daemon = True
    notice.start()
