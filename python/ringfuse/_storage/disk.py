"""Files on this machine's disks."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

CHUNK_BYTES = 8 << 20
PARALLEL_FILES = 16
PART_SUFFIX = ".ringfuse-part"

# A stamp as a plain tuple, which can cross a channel.
PlainStamp = tuple[int, Any]


class Stamp(NamedTuple):
    """Changes whenever its file does."""

    size: int
    version: object


class FileChanged(Exception):
    """While it was being read."""


def _stamp(status: os.stat_result) -> PlainStamp:
    return status.st_size, (status.st_ino, status.st_mtime_ns, status.st_mode)


def inode_of(stamp: PlainStamp) -> int:
    return int(stamp[1][0])


def chunks_of(
    path: Path, may_grow: bool = False, expected: PlainStamp | None = None
) -> Iterator[bytes]:
    """One version of a file, whole, or else `FileChanged` in place of the end."""
    with path.open("rb") as file:
        before = _stamp(os.fstat(file.fileno()))
        if expected not in (None, before):
            raise FileChanged(f"{path} has changed")
        left = before[0]
        while chunk := file.read(min(left, CHUNK_BYTES)):
            left -= len(chunk)
            yield chunk
        if left or not (may_grow or before == _stamp(os.fstat(file.fileno()))):
            raise FileChanged(f"{path} changed while it was read")


def effective_mode(path: Path, name: str) -> int:
    """A file's permissions, less those of whom one of the folders in its `name` keeps out."""
    mode = path.stat().st_mode & 0o777
    for parent in list(path.parents)[: name.count("/")]:
        allowed = parent.stat().st_mode
        for may_enter, rights in (stat.S_IXGRP, stat.S_IRWXG), (stat.S_IXOTH, stat.S_IRWXO):
            mode &= ~0 if allowed & may_enter else ~rights
    return mode


def walk(
    folder: str,
    locate: Callable[[str], object] = str,
    prefix: str = "",
    above: tuple[str, ...] = (),
) -> Iterator[tuple[str, str, PlainStamp]]:
    """Each file's name, path and stamp. Links are followed, to where `locate` says they lead."""
    real = os.path.realpath(folder)
    if any(f"{each}/".startswith(f"{real.rstrip('/')}/") for each in above):
        return  # A link to a folder above would never end.
    entries = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        entries = list(os.scandir(folder))
    for entry in entries:
        path = entry.path
        if entry.is_symlink():
            with contextlib.suppress(OSError):
                path = os.path.join(folder, str(locate(os.readlink(path))))
        if (status := _status(path)) is None or entry.name.endswith(PART_SUFFIX):
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from walk(path, locate, f"{prefix}{entry.name}/", (*above, real))
        elif stat.S_ISREG(status.st_mode):
            yield prefix + entry.name, path, _stamp(status)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _make_folders(path: str) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        _sync(os.path.dirname(path))


class Disk:
    """In steps small enough for another host to ask for."""

    def stamp(self, path: str) -> PlainStamp | None:
        status = _status(path)
        return _stamp(status) if status and stat.S_ISREG(status.st_mode) else None

    def mode(self, path: str) -> int:
        return os.stat(path).st_mode & 0o777

    def find(self, folder: str) -> dict[str, PlainStamp]:
        return {name: stamp for name, _, stamp in walk(folder)}

    def read(self, path: str, start: int, length: int | None = CHUNK_BYTES) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(length)

    def create(self, path: str, mode: int | None) -> None:
        """With a `mode`, the file is private until it is finished."""
        for is_last_try in (False, True):
            try:
                _make_folders(os.path.dirname(path))
                return Path(path).touch(0o666 if mode is None else 0o600, exist_ok=False)
            except FileNotFoundError:  # Another job has just removed a folder that it emptied.
                if is_last_try:
                    raise

    def append(self, path: str, data: bytes) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(data)

    def finish(self, part: str, path: str, mode: int | None) -> None:
        if mode is not None:
            with contextlib.suppress(PermissionError):  # The file system has no modes.
                os.chmod(part, mode & 0o777 | stat.S_IRUSR)
        _sync(part)
        self.move(part, path)

    def move(self, old: str, new: str) -> None:
        _make_folders(os.path.dirname(new))
        os.replace(old, new)
        _sync(os.path.dirname(new))

    def remove(self, path: str, within: str = "") -> None:
        """Also the folders that this empties, below `within`."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            os.unlink(path)
        with contextlib.suppress(OSError):
            while within and (path := os.path.dirname(path)).startswith(f"{within.rstrip('/')}/"):
                os.rmdir(path)

    def remove_tree(self, path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)
