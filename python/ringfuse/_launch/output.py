"""Prints the ranks' output, each line after its rank's tag, and remembers how it ended."""

from __future__ import annotations

import re
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Protocol, TextIO

from .plan import Plan

_TAIL_BYTES = 1 << 14
_TAIL_LINES = 100
_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")


class Listener(Protocol):
    """Takes the ranks' output in place of the terminal, and hears how each ends."""

    def on_output(self, rank: int, stream: str, text: bytes) -> None: ...
    def on_exit(self, rank: int, status: int, last_words: str) -> None: ...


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
        for rank in range(plan.size):
            self.open_files(rank)

    def open_files(self, rank: int) -> None:
        if (directory := self._plan.output_directory) is not None:
            folder = Path(directory, f"rank.{rank:0{len(str(self._plan.size - 1))}}")
            folder.mkdir(parents=True, exist_ok=True)
            for stream in ("stdout", "stderr"):
                self._files[rank, stream] = folder / stream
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
                with path.open("ab") as file:
                    file.write(self._lines[path].format(rank, tag, text))
            _write(getattr(sys, stream), self._lines[stream].format(rank, tag, text))

    def from_starter(self, name: str, text: bytes) -> None:
        with self._lock:
            self._remember(name, text)
            _write(sys.stderr, self._lines["stderr"].format(name, b"", text))

    def finish(self) -> None:
        with self._lock:
            for stream in ("stdout", "stderr"):
                _write(getattr(sys, stream), self._lines[stream].finish())

    def last_words(self, source: int | str) -> str:
        """The end of a rank's or a starter's standard error."""
        lines = self._tails[source].decode(errors="replace").rstrip().split("\n")
        return "\n".join(lines[-_TAIL_LINES:])

    def _remember(self, source: int | str, text: bytes) -> None:
        self._tails[source] = (self._tails[source] + text)[-_TAIL_BYTES:]


def _write(stream: TextIO, text: bytes) -> None:
    stream.flush()
    if hasattr(stream, "buffer"):
        stream.buffer.write(text)
    else:  # A notebook's.
        stream.write(text.decode(errors="replace"))
    stream.flush()
