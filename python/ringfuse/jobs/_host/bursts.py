"""Watches a host's checkpoint folder, and tells when a burst of writes has ended.

A file that stays open, or that changes without a pause, is in the background, as a log is: it
holds back only itself. It counts as part of the burst only if it looks like part of a checkpoint.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..._storage.disk import PlainStamp, inode_of, walk
from .._shapes import pattern_of
from .writers import Writer, find_writers

QUIET_SECONDS = 1.0
SECONDS_BETWEEN_LOOKS = 0.2
# No log keeps up this rate, and no disk is slower.
_BULK_BYTES_PER_SECOND = 256 << 10
_LONGEST_STALL_SECONDS = 30.0


class Look(NamedTuple):
    quiet: float  # Seconds since any closed file changed, or an open part of the burst did.
    quiet_but_for_background: float
    was_cut: bool  # The writer of a part of the burst has died.
    cost: float  # Seconds of a core, for listing the folder.


class Contents(NamedTuple):
    """The files that are not as they were restored. `present` has all names."""

    settled: dict[str, PlainStamp]
    background: dict[str, PlainStamp]  # Closed, but changed within the last second.
    held: list[str]  # Open for writing, or left so by a process that died.
    present: list[str]


@dataclass
class _Run:
    """A spell in which a file is open, or changes with no pause."""

    began: float
    first_size: int
    resembles_checkpoint: bool = False
    changed: float = 0
    grew: float = 0
    writer: Writer | None = None
    is_background: bool = False

    def is_part_of_burst(self, size: int, now: float) -> bool:
        age = now - self.began
        is_bulk = size - self.first_size > _BULK_BYTES_PER_SECOND * max(age, QUIET_SECONDS)
        if is_bulk and now - self.grew < _LONGEST_STALL_SECONDS:
            return True
        if self.writer is None:
            return age < QUIET_SECONDS
        return (
            self.resembles_checkpoint and not self.writer.appends and age < _LONGEST_STALL_SECONDS
        )


class BurstWatcher:
    def __init__(
        self, folder: Path, restored: Collection[str], locate: Callable[[str], object] = str
    ) -> None:
        """`locate` says where a link that the script has made leads, as seen from here."""
        self._folder, self._locate = str(folder), locate
        present = self._scan()
        self._restored = {name: present[name] for name in restored if name in present}
        self._seen = dict(self._restored)
        self._patterns = set(map(pattern_of, self._seen))  # Of files that have been seen closed.
        self._runs: dict[str, _Run] = {}
        self._overwritten: dict[str, int] = {}  # The inode that each had before its last change.
        self.authors: set[int] = set()  # The processes seen to write part of a burst.
        self._cut: dict[str, PlainStamp] = {}
        self._changed = self._burst_changed = -math.inf

    def look(self, died: Callable[[], Collection[int]]) -> Look:
        """`died` gives the processes that have ended badly."""
        start = time.thread_time()
        earlier, self._seen = self._seen, self._scan()
        cost = time.thread_time() - start
        changed = {name for name, stamp in self._seen.items() if earlier.get(name) != stamp}
        known = {name: run.writer for name, run in self._runs.items() if run.writer}
        suspects = {name: self.paths[name] for name in {*changed, *known} & self._seen.keys()}
        writers = find_writers(suspects, known)
        dead, now, was_cut = died(), time.monotonic(), False

        if earlier.keys() - self._seen.keys():
            self._changed = self._burst_changed = now
        self._runs = {name: run for name, run in self._runs.items() if name in self._seen}
        self._patterns |= {pattern_of(name) for name in changed - writers.keys()}
        for name in changed - self._runs.keys():
            old_size = earlier[name][0] if name in earlier else 0
            first_size = old_size if old_size <= self._seen[name][0] else 0
            self._runs[name] = _Run(now, first_size)
            if name in earlier:
                self._overwritten[name] = inode_of(earlier[name])
        for name, run in list(self._runs.items()):
            size, was_open = self._seen[name][0], run.writer
            run.writer = writers.get(name)
            if now - run.began < QUIET_SECONDS:
                run.resembles_checkpoint |= pattern_of(name) in self._patterns
            if name not in earlier or size > earlier[name][0]:
                run.grew = now
            if was_open and not run.writer and was_open.pid in dead:
                self._cut[name] = self._seen[name]
                was_cut |= not run.is_background
            self._advance(name, run, now, name in changed, bool(was_open))
        return Look(now - self._changed, now - self._burst_changed, was_cut, cost)

    def contents(self) -> Contents:
        contents = Contents({}, {}, [], list(self._seen))
        for name, stamp in self._seen.items():
            run = self._runs.get(name)
            if (run and run.writer) or self._cut.get(name) == stamp:
                contents.held.append(name)
            elif self._restored.get(name) != stamp:
                is_background = run is not None and run.is_background
                (contents.background if is_background else contents.settled)[name] = stamp
        return contents

    def size_shows_progress(self, name: str) -> bool:
        """Not if the file was written over in place, or was given its size before its contents."""
        stamp = self._seen[name]
        with open(self.paths[name], "rb") as file:
            has_hole = stamp[0] > 0 and os.lseek(file.fileno(), 0, os.SEEK_HOLE) < stamp[0]
        return not has_hole and self._overwritten.get(name) != inode_of(stamp)

    def _scan(self) -> dict[str, PlainStamp]:
        found = list(walk(self._folder, self._locate))
        self.paths = {name: path for name, path, _ in found}
        return {name: stamp for name, _, stamp in found}

    def _advance(self, name: str, run: _Run, now: float, has_changed: bool, was_open: bool) -> None:
        if run.writer or has_changed or was_open:
            run.changed = now if run.writer or was_open else self._time_of_change(name, now)
            run.is_background = not run.is_part_of_burst(self._seen[name][0], now)
            if not run.is_background:
                self._burst_changed = max(self._burst_changed, run.changed)
                self.authors |= {run.writer.pid} if run.writer else set()
            if not (run.is_background and run.writer):
                self._changed = max(self._changed, run.changed)
        elif now - run.changed >= QUIET_SECONDS:
            del self._runs[name]
            if run.is_background:  # Its fellows may come to rest a moment later.
                self._burst_changed = now

    def _time_of_change(self, name: str, now: float) -> float:
        """A file server's clock may be off, so it counts only within the time between looks."""
        try:
            age = time.time() - os.stat(self.paths[name]).st_ctime
        except OSError:
            age = 0
        return now - min(max(age, 0), SECONDS_BETWEEN_LOOKS)
