"""All that a job's host may ask of the supervisor."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterable
from pathlib import Path

from ..._storage.disk import CHUNK_BYTES, Disk
from ..._storage.store import Store, is_local


class HostAccess:
    """Of this machine's disk, a host reads only the files that it was given, and writes only to the
    job's places in the store."""

    def __init__(
        self,
        is_on_this_machine: bool,
        readable: Container[str],
        writable: Iterable[str],
        claim: Callable[[str, list[str]], list[str]],
        on_fault: Callable[[str], None],
    ) -> None:
        self._is_on_this_machine = is_on_this_machine
        self._writable = [os.path.realpath(uri) for uri in writable if is_local(uri)]
        self._readable = readable
        self._disk = Disk()
        self.claim, self.fail = claim, on_fault

    def download(self, files: dict[str, str], folder: str, keep_modes: bool) -> None:
        """Loading an S3 client takes most of a second, and the supervisor has one."""
        if not self._is_on_this_machine:
            raise PermissionError("a host on another machine makes its own copies")
        Store().download({k: self._to_read(v) for k, v in files.items()}, folder, keep_modes)

    def mode(self, path: str) -> int:
        return self._disk.mode(self._to_read(path))

    def read(self, path: str, start: int, length: int | None = CHUNK_BYTES) -> bytes:
        return self._disk.read(self._to_read(path), start, length)

    def create(self, path: str, mode: int | None) -> None:
        self._disk.create(self._to_write(path), mode)

    def append(self, path: str, data: bytes) -> None:
        self._disk.append(self._to_write(path), data)

    def finish(self, part: str, path: str, mode: int | None) -> None:
        self._disk.finish(self._to_write(part), self._to_write(path), mode)

    def remove(self, path: str) -> None:
        self._disk.remove(self._to_write(path))

    def _to_read(self, uri: str) -> str:
        if uri not in self._readable:
            raise PermissionError(f"{uri} is none of this job's inputs")
        return uri

    def _to_write(self, path: str) -> str:
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(folder) for folder in self._writable):
            raise PermissionError(f"{path} is in none of this job's folders")
        return path
