"""Files behind a URI: an absolute path, or `s3://`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from .disk import PARALLEL_FILES, PART_SUFFIX, Disk, FileChanged, Stamp
from .s3 import S3Store

# A folder for work in progress, which listings of the folders above it leave out.
PENDING = ".ringfuse-pending"

_Item = TypeVar("_Item")


class StoreError(OSError):
    """A store could not be reached, or refused. A later attempt may fare better."""


def is_local(uri: str) -> bool:
    return uri.startswith("/")


def checked_uri(text: str, folder: Path) -> str:
    if re.fullmatch(r"s3://[\w.-]+(/.*)?", text, re.IGNORECASE | re.DOTALL):
        return "s3" + text[2:]
    if re.match(r"(?!file://)\w+://|s3:", text, re.IGNORECASE):
        raise ValueError("a local path or s3://BUCKET/KEY")
    path = re.sub("^file://", "", text, flags=re.IGNORECASE)
    return os.path.abspath(folder / os.path.expanduser(path))


def join(uri: str, *names: str) -> str:
    return "/".join([uri.rstrip("/"), *names])


def inside(folder: Path, name: str) -> Path:
    """The place for a name that a store or an archive gave, which may try to lead elsewhere."""
    path = folder / name
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise ValueError(f"{name!r} leads out of its folder")
    return path


def in_parallel(work: Callable[[_Item], object], items: Iterable[_Item]) -> None:
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        list(pool.map(work, items))


class _LocalStore:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def stamp(self, uri: str) -> Stamp | None:
        found = self._disk.stamp(uri)
        return found and Stamp(*found)

    def find(self, uri: str) -> dict[str, Stamp]:
        return {name: Stamp(*stamp) for name, stamp in self._disk.find(uri).items()}

    def find_by_prefix(self, uri: str) -> dict[str, Stamp]:
        return {}  # A path means just what it says.

    def read(self, uri: str, start: int) -> Iterator[bytes]:
        while chunk := self._disk.read(uri, start):
            start += len(chunk)
            yield chunk

    def read_at_once(self, uri: str, start: int, length: int | None) -> bytes:
        return self._disk.read(uri, start, length)

    def write(self, uri: str, chunks: Iterable[bytes], mode: int | None) -> None:
        part = f"{os.path.dirname(uri)}/.{os.urandom(8).hex()}{PART_SUFFIX}"
        self._disk.create(part, mode)
        try:
            for chunk in chunks:
                self._disk.append(part, chunk)
            self._disk.finish(part, uri, mode)
        except BaseException:
            self._disk.remove(part)
            raise

    def mode(self, uri: str) -> int | None:
        return self._disk.mode(uri)

    def move(self, old: str, new: str) -> None:
        self._disk.move(old, new)

    def remove_tree(self, uri: str) -> None:
        self._disk.remove_tree(uri)

    def remove(self, uri: str, within: str) -> None:
        self._disk.remove(uri, within)


_s3_store = functools.cache(S3Store)
_making_s3_store = threading.Lock()


class Store:
    """Any URI. A file that is written appears whole, and on the disk itself, or not at all."""

    def __init__(self, disk: Disk | None = None, seconds_to_look: float | None = None) -> None:
        """`seconds_to_look` bounds each request that lists or looks for files, with its retries."""
        self._local = _LocalStore(disk or Disk())
        self._seconds_to_look = seconds_to_look

    def find(self, uri: str) -> dict[str, Stamp]:
        """The files in a folder, at any depth, by their names within it."""
        with self._of(uri, "list") as store:
            return {k: v for k, v in store.find(uri).items() if PENDING not in k.split("/")}

    def exists(self, uri: str) -> bool:
        with self._of(uri, "look for") as store:
            return store.stamp(uri) is not None

    def select(self, uri: str) -> dict[str, str]:
        """The names and URIs of a folder's files, or else of one file, or else of a prefix's."""
        parent, _, name = uri.rpartition("/")
        with self._of(uri, "list") as store:
            if found := self.find(uri):
                return {name: join(uri, name) for name in sorted(found)}
            if store.stamp(uri):
                return {name: uri}
            return {name: join(parent, name) for name in sorted(store.find_by_prefix(uri))}

    def read(self, uri: str, start: int = 0) -> Iterator[bytes]:
        with self._of(uri, "read") as store:
            yield from store.read(uri, start)

    def read_at_once(self, uri: str, start: int = 0, length: int | None = None) -> bytes:
        """A range, or a small file, of one version even while the file is being replaced."""
        with self._of(uri, "read") as store:
            return store.read_at_once(uri, start, length)

    def write(self, uri: str, chunks: Iterable[bytes], mode: int | None = None) -> None:
        with self._of(uri, "write") as store:
            store.write(uri, chunks, mode)

    def move(self, old: str, new: str) -> None:
        """Within one store. `new` is replaced at one stroke, but `old` may outlive a crash."""
        with self._of(new, "write") as store:
            store.move(old, new)

    def remove_tree(self, uri: str) -> None:
        with self._of(uri, "remove") as store:
            store.remove_tree(uri)

    def remove(self, folder: str, name: str) -> None:
        with self._of(join(folder, name), "remove") as store:
            store.remove(join(folder, name), folder)

    def download(self, files: dict[str, str], folder: str | Path, keep_modes: bool = False) -> None:
        """`files` has the URI for each name. The copies are writable."""

        def fetch(name: str) -> None:
            with self._of(files[name], "read") as store:
                mode = store.mode(files[name]) if keep_modes else None
            (path := inside(Path(folder), name)).parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.touch(0o666 if mode is None else 0o600)
            try:
                with path.open("wb") as file:
                    file.writelines(self.read(files[name]))
            except BaseException:
                path.unlink()
                raise
            if mode is not None:
                path.chmod(mode | 0o600)

        os.makedirs(folder, exist_ok=True)
        in_parallel(fetch, files)

    @contextlib.contextmanager
    def _of(self, uri: str, verb: str) -> Iterator[_LocalStore | S3Store]:
        if not (is_local(uri) or uri.startswith("s3://")):  # s3fs would take it for a bucket.
            raise ValueError(f"{uri!r} is neither an absolute path nor an s3:// URI")
        try:
            if is_local(uri):
                yield self._local
            else:
                with _making_s3_store:
                    store = _s3_store(self._seconds_to_look)
                yield store
        except (FileChanged, ImportError, StoreError):
            raise
        except Exception as error:  # botocore's and aiohttp's have no common base.
            missing = isinstance(error, FileNotFoundError)
            why = f"{error}" if not missing or str(error) not in uri else "it does not exist"
            kind = FileNotFoundError if missing else StoreError
            raise kind(f"cannot {verb} {uri}: {why or type(error).__name__}") from None
