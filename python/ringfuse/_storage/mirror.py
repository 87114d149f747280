"""Keeps a folder in the store up to date with one that a script is writing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from .store import Disk, FileChanged, Stamp, Store, chunks_of, in_parallel, join

# S3 cannot append, so a growing file is sent whole each time, in at most this share of the time.
_LARGEST_SHARE = 0.25


class Mirror:
    """Logs are stored as they grow. Checkpoints are stored at rest, and their deletions follow."""

    def __init__(self, store: Store, folder: Path, uri: str, holds_checkpoints: bool) -> None:
        self.folder = folder
        self._store = store
        self._uri = uri
        self._holds_checkpoints = holds_checkpoints
        self._stored: dict[str, Stamp] = {}
        self._last_seen: dict[str, Stamp] = {}
        self._not_before: dict[str, float] = {}

    def restore(self, fetcher: Store) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._holds_checkpoints:
            files = {name: join(self._uri, name) for name in fetcher.find(self._uri)}
            fetcher.download(files, self.folder)
            self._stored = {name: stamp for name, stamp in self._scan().items() if name in files}

    def sync(self, final: bool = False) -> None:
        """In the `final` pass nothing writes any more."""
        present, last_seen = self._scan(), self._last_seen
        self._last_seen = present
        changed = [name for name, stamp in present.items() if self._stored.get(name) != stamp]

        def is_due(name: str) -> bool:
            if self._holds_checkpoints:
                return last_seen.get(name) == present[name]
            return time.monotonic() >= self._not_before.get(name, 0)

        due = [name for name in changed if final or is_due(name)]
        in_parallel(lambda name: self._upload(name, present[name]), due)
        # An old checkpoint goes only once the store has all that may have replaced it.
        just_gone = not final and last_seen.keys() - present.keys()
        if self._holds_checkpoints and not just_gone and present.keys() <= self._stored.keys():
            for name in self._stored.keys() - present.keys():
                self._store.remove(self._uri, name)
                del self._stored[name]

    def _scan(self) -> dict[str, Stamp]:
        return Disk().find(str(self.folder))

    def _upload(self, name: str, stamp: Stamp) -> None:
        start, path = time.monotonic(), self.folder / name
        try:
            with contextlib.suppress(FileChanged):
                self._store.write(join(self._uri, name), self._chunks(path, stamp))
                self._stored[name] = stamp
        except FileNotFoundError:
            if path.exists():  # So it is the bucket that is missing.
                raise
        self._not_before[name] = start + (time.monotonic() - start) / _LARGEST_SHARE

    def _chunks(self, path: Path, stamp: Stamp) -> Iterator[bytes]:
        yield from chunks_of(path, may_grow=not self._holds_checkpoints)
        if self._holds_checkpoints and Disk().stamp(str(path)) != stamp:
            raise FileChanged(f"{path} is no longer the file that was at rest")
