"""Prints the ranks' output, each line after its rank's tag, and remembers how it ended."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, TextIO

from .plan import Plan

_TAIL_BYTES = 1 << 14
_TAIL_LINES = 100
_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")


class Listener(Protocol):
    """Takes all output in place of the terminal. The source is a rank, or a spawner's name."""

    def on_output(self, source: int | str, stream: str, text: bytes) -> None: ...


class Lines:
    """One destination, on which each source's text starts on a line of its own."""

    def __init__(self) -> None:
        self._writer: object = None
        self._last_byte = b"\n"

    def format(self, source: object, tag: bytes, text: bytes) -> bytes:
        parts = [self.finish()] if source != self._writer else []
        for line in _LINE.findall(text):
            # A progress bar returns to the start of its line, and draws over the tag.
            starts = self._last_byte == b"\n" or (self._last_byte == b"\r" and line != b"\n")
            parts += [tag, line] if starts else [line]
            self._last_byte = line[-1:]
        self._writer = source
        return b"".join(parts)

    def finish(self) -> bytes:
        ending = b"" if self._last_byte == b"\n" else b"\n"
        self._last_byte = b"\n"
        return ending


class Output:
    def __init__(self, plan: Plan, listener: Listener | None) -> None:
        self._plan = plan
        self._listener = listener
        self._lock = threading.Lock()
        self._lines: dict[object, Lines] = defaultdict(Lines)
        self._tails: dict[object, bytes] = defaultdict(bytes)
        self._files: dict[tuple[int, str], Path] = {}
        self._has_warned: set[object] = set()
        for rank in range(plan.size):
            self.open_files(rank)

    def open_files(self, rank: int) -> None:
        if (directory := self._plan.output_directory) is not None:
            folder = Path(directory, f"rank.{rank:0{len(str(self._plan.size - 1))}}")
            self._files |= {(rank, stream): folder / stream for stream in ("stdout", "stderr")}
            with self._despite_a_full_disk(directory):
                folder.mkdir(parents=True, exist_ok=True)
                for stream in ("stdout", "stderr"):
                    (folder / stream).write_bytes(b"")

    def is_writing(self) -> bool:
        """A slow reader of the output holds up all that the agents say."""
        return self._lock.locked()

    def from_rank(self, rank: int, stream: str, text: bytes) -> None:
        when = time.asctime() if self._plan.timestamps else ""
        tag = f"{when}[{'1,' if self._plan.use_mpi else ''}{rank}]<{stream}>:".encode()
        with self._lock:
            if stream == "stderr":
                self._remember(rank, text)
            if self._listener is not None:
                return self._listener.on_output(rank, stream, text)
            if path := self._files.get((rank, stream)):
                self._append(path, self._lines[path].format(rank, tag, text))
            self._print(stream, self._lines[stream].format(rank, tag, text))

    def from_spawner(self, name: str, text: bytes) -> None:
        with self._lock:
            self._remember(name, text)
            if self._listener is not None:
                return self._listener.on_output(name, "stderr", text)
            self._print("stderr", self._lines["stderr"].format(name, b"", text))

    def finish(self) -> None:
        with self._lock:
            for stream in ("stdout", "stderr"):
                self._print(stream, self._lines[stream].finish())

    def last_words(self, source: int | str) -> str:
        """The end of a rank's or a spawner's standard error."""
        lines = self._tails[source].decode(errors="replace").rstrip().split("\n")
        return "\n".join(lines[-_TAIL_LINES:])

    def _remember(self, source: int | str, text: bytes) -> None:
        self._tails[source] = (self._tails[source] + text)[-_TAIL_BYTES:]

    def _append(self, path: Path, text: bytes) -> None:
        try:
            with path.open("ab") as file:
                file.write(text)
        except OSError as error:
            self._warn(self._plan.output_directory, error)

    def _print(self, stream: str, text: bytes) -> None:
        with self._despite_a_full_disk(stream):
            _write(getattr(sys, stream), text)

    @contextlib.contextmanager
    def _despite_a_full_disk(self, where: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            descriptor = {"stdout": 1, "stderr": 2}.get(where)
            self._warn(os.readlink(f"/proc/self/fd/{descriptor}") if descriptor else where, error)

    def _warn(self, path: object, error: OSError) -> None:
        if path not in self._has_warned:
            self._has_warned.add(path)
            line = (
                f"ringfuse: cannot write the output to {path}: {error.strerror}; the job goes on\n"
            )
            with contextlib.suppress(OSError):
                _write(sys.stderr, self._lines["stderr"].format(self, b"", os.fsencode(line)))


def _write(stream: TextIO, text: bytes) -> None:
    stream.flush()
    if not hasattr(stream, "buffer"):  # A notebook's.
        stream.write(text.decode(errors="replace"))
        return stream.flush()
    # Past the buffer, which would keep what a full disk refuses, and fail this process's exit.
    raw = getattr(stream.buffer, "raw", stream.buffer)
    while text:
        text = text[raw.write(text) or 0 :]
