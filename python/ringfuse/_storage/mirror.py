"""Keeps a folder in the store up to date with one in which a script writes logs."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from .disk import Disk, FileChanged, PlainStamp, chunks_of, effective_mode
from .store import Store, in_parallel, join

# S3 cannot append, so a growing file is sent whole each time, in at most this share of the time.
_LARGEST_SHARE = 0.25


def upload(
    store: Store,
    path: Path,
    name: str,
    uri: str,
    may_grow: bool = False,
    expected: PlainStamp | None = None,
) -> None:
    """To `name` under `uri`, with its mode. A file that has gone is `FileChanged` too."""
    try:
        chunks = chunks_of(path, may_grow, expected)
        store.write(join(uri, name), chunks, effective_mode(path, name))
    except (FileNotFoundError, NotADirectoryError):
        if path.exists():  # So it is the bucket that is missing.
            raise
        raise FileChanged(f"{path} has been removed") from None


def upload_versions(
    store: Store, files: dict[str, tuple[Path, PlainStamp]], uri: str, scratch: Path | None
) -> None:
    """Exactly those versions. A copy in `scratch` lets the script replace them meanwhile."""

    def send(target: Store, where: str) -> None:
        in_parallel(
            lambda name: upload(target, files[name][0], name, where, expected=files[name][1]), files
        )

    # The script needs room for its next checkpoint too.
    needed = 3 * sum(stamp[0] for _, stamp in files.values())
    if scratch is None or shutil.disk_usage(scratch).free < needed:
        return send(store, uri)
    with tempfile.TemporaryDirectory(dir=scratch) as copies:
        send(Store(_Scratch()), copies)
        in_parallel(lambda name: upload(store, Path(copies, name), name, uri), files)


class _Scratch(Disk):
    def finish(self, part: str, path: str, mode: int | None) -> None:
        """With no sync, which would take longer than the copy."""
        os.chmod(part, (mode or 0) | stat.S_IRUSR)
        os.replace(part, path)


class Mirror:
    """Files are stored as they grow, and are never removed from the store."""

    def __init__(self, store: Store, folder: Path, uri: str) -> None:
        self.folder = folder
        self._store = store
        self._uri = uri
        self._stored: dict[str, PlainStamp] = {}
        self._not_before: dict[str, float] = {}

    def sync(self, final: bool = False, select: Callable[[list[str]], list[str]] = list) -> None:
        """In the `final` pass nothing writes any more. `select` may leave out some files."""
        present = Disk().find(str(self.folder))
        due = [
            name
            for name, stamp in present.items()
            if self._stored.get(name) != stamp
            and (final or time.monotonic() >= self._not_before.get(name, 0))
        ]
        if due:
            in_parallel(lambda name: self._upload(name, present[name]), select(due))

    def forget(self, names: Iterable[str]) -> None:
        """The next pass stores them again."""
        for name in names:
            self._stored.pop(name, None)

    def _upload(self, name: str, stamp: PlainStamp) -> None:
        start = time.monotonic()
        with contextlib.suppress(FileChanged):
            upload(self._store, self.folder / name, name, self._uri, may_grow=True)
            self._stored[name] = stamp
        self._not_before[name] = start + (time.monotonic() - start) / _LARGEST_SHARE
