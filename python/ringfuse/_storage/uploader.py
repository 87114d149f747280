"""Sends a run to S3 from a process of its own, which finishes even if training is killed."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from .._base.environment import DEBUG_VARIABLE, PROFILE_VARIABLE
from .mirror import Mirror
from .store import Store

_SECONDS_BETWEEN_SYNCS = 1
_SECONDS_TO_FINISH = 120


class Upload:
    """What is written to `folder` goes to the URI."""

    def __init__(self, uri: str, module: str = __name__) -> None:
        """The process runs the `run_uploader` of `module`."""
        self.folder = tempfile.mkdtemp(prefix="ringfuse-upload-")
        program = f"import sys; from {module} import run_uploader; run_uploader(*sys.argv[1:])"
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, self.folder, uri, str(os.getpid())],
            cwd="/",
            env={**os.environ, DEBUG_VARIABLE: "", PROFILE_VARIABLE: ""},
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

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
        # A forked child of the training process may keep the pipe open.
        is_last = is_told or os.getppid() != int(parent)
        try:
            mirror.sync(final=is_last)
            if close and is_told and (word := sys.stdin.readline().strip()).isdigit():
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
