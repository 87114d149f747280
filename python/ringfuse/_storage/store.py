"""Files behind a URI: an absolute path, or `s3://`."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import secrets
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .._frameworks import require

CHUNK_BYTES = 8 << 20
_PARALLEL_FILES = 16
_UNFINISHED = ".ringfuse-part"

_Item = TypeVar("_Item")


class Stamp(NamedTuple):
    """Changes whenever its file does."""

    size: int
    version: object


class StoreError(OSError):
    """A store could not be reached, or refused. A later attempt may fare better."""


class FileChanged(Exception):
    """While it was being read."""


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
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        list(pool.map(work, items))


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, (status.st_ino, status.st_mtime_ns))


def chunks_of(path: Path, may_grow: bool = False) -> Iterator[bytes]:
    """One version of a file, whole, or else `FileChanged` in place of the end."""
    with path.open("rb") as file:
        before = _stamp(os.fstat(file.fileno()))
        left = before.size
        while chunk := file.read(min(left, CHUNK_BYTES)):
            left -= len(chunk)
            yield chunk
        if left or not (may_grow or before == _stamp(os.fstat(file.fileno()))):
            raise FileChanged(f"{path} changed while it was read")


class Disk:
    """This machine's files, in steps small enough for another host to ask for."""

    def stamp(self, path: str) -> Stamp | None:
        try:
            status = os.stat(path)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise
        return _stamp(status) if stat.S_ISREG(status.st_mode) else None

    def find(self, folder: str) -> dict[str, Stamp]:
        def unless_gone(error: OSError) -> None:
            if not isinstance(error, (FileNotFoundError, NotADirectoryError)):
                raise error

        found = {}
        for parent, folders, names in os.walk(folder, onerror=unless_gone, followlinks=True):
            real = Path(parent).resolve()  # A link to a folder above would never end.
            folders[:] = [f for f in folders if not real.is_relative_to((real / f).resolve())]
            prefix = parent[len(folder) :].strip("/")
            for name in names:
                if not name.endswith(_UNFINISHED) and (stamp := self.stamp(f"{parent}/{name}")):
                    found[os.path.join(prefix, name)] = stamp
        return found

    def read(self, path: str, start: int, length: int | None = CHUNK_BYTES) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(length)

    def append(self, path: str, data: bytes) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.write(data)

    def rename(self, old: str, new: str) -> None:
        os.replace(old, new)

    def remove(self, path: str, within: str = "") -> None:
        """Also the folders that this empties, below `within`."""
        Path(path).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            while within and (path := os.path.dirname(path)).startswith(join(within, "")):
                os.rmdir(path)


class _LocalStore:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def stamp(self, uri: str) -> Stamp | None:
        return self._disk.stamp(uri)

    def find(self, uri: str) -> dict[str, Stamp]:
        return self._disk.find(uri)

    def find_by_prefix(self, uri: str) -> dict[str, Stamp]:
        return {}  # A path means just what it says.

    def read(self, uri: str, start: int) -> Iterator[bytes]:
        while chunk := self._disk.read(uri, start):
            start += len(chunk)
            yield chunk

    def read_at_once(self, uri: str, start: int, length: int | None) -> bytes:
        return self._disk.read(uri, start, length)

    def write(self, uri: str, chunks: Iterable[bytes]) -> None:
        part = f"{os.path.dirname(uri)}/.{secrets.token_hex(8)}{_UNFINISHED}"
        self._disk.append(part, b"")
        try:
            for chunk in chunks:
                self._disk.append(part, chunk)
            self._disk.rename(part, uri)
        except BaseException:
            self._disk.remove(part)
            raise

    def remove(self, uri: str, within: str) -> None:
        self._disk.remove(uri, within)


class _S3Store:
    def __init__(self) -> None:
        s3fs = require("s3fs", "An s3:// URI")
        # Beside the newest boto3, `pip install s3fs` settles for 0.4.2, which pins no botocore.
        if s3fs.__version__.startswith("0."):
            raise ImportError(
                f"s3fs {s3fs.__version__} is too old for an s3:// URI: pip install 'ringfuse[jobs]'"
            )
        self._files = s3fs.S3FileSystem(
            endpoint_url=os.environ.get("S3_ENDPOINT_URL") or None,
            use_listings_cache=False,
            skip_instance_cache=True,
            config_kwargs={"max_pool_connections": 2 * _PARALLEL_FILES},
        )
        self._files.retries = 1  # On top of botocore's, which the AWS settings govern.

    def stamp(self, uri: str) -> Stamp | None:
        with contextlib.suppress(FileNotFoundError):
            if (info := self._files.info(uri))["type"] == "file":
                return self._stamp(info)
        return None

    def find(self, uri: str) -> dict[str, Stamp]:
        return self.find_by_prefix(join(uri, ""))

    def find_by_prefix(self, uri: str) -> dict[str, Stamp]:
        """The names start after the prefix's last slash."""
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        found, more = {}, dict[str, str]()
        # fsspec's own `find` refuses a whole bucket, and hides that one is missing.
        while True:
            page = self._files.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **more)
            for info in page.get("Contents", []):
                if not info["Key"].endswith("/"):
                    found[info["Key"][prefix.rfind("/") + 1 :]] = Stamp(info["Size"], info["ETag"])
            if not page.get("IsTruncated"):
                return found
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def read(self, uri: str, start: int) -> Iterator[bytes]:
        with self._files.open(uri, "rb", cache_type="none") as file:
            file.seek(start)
            yield from iter(functools.partial(file.read, CHUNK_BYTES), b"")

    def read_at_once(self, uri: str, start: int, length: int | None) -> bytes:
        end = None if length is None else start + length
        return bytes(self._files.cat_file(uri, start=start or None, end=end))

    def write(self, uri: str, chunks: Iterable[bytes]) -> None:
        file = self._files.open(uri, "wb", autocommit=False)
        try:
            with file:
                for chunk in chunks:
                    file.write(chunk)
            file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            raise

    def remove(self, uri: str, within: str) -> None:
        self._files.rm_file(uri)

    @staticmethod
    def _stamp(info: dict[str, Any]) -> Stamp:
        return Stamp(info["size"], info.get("ETag"))


_s3_store = functools.cache(_S3Store)
_making_s3_store = threading.Lock()


class Store:
    """Any URI. A file that is written appears whole, or not at all."""

    def __init__(self, disk: Disk | None = None) -> None:
        self._local = _LocalStore(disk or Disk())

    def find(self, uri: str) -> dict[str, Stamp]:
        """The files in a folder, at any depth, by their names within it."""
        with self._of(uri, "list") as store:
            return store.find(uri)

    def exists(self, uri: str) -> bool:
        with self._of(uri, "look for") as store:
            return store.stamp(uri) is not None

    def select(self, uri: str) -> dict[str, str]:
        """The names and URIs of a folder's files, or else of one file, or else of a prefix's."""
        parent, _, name = uri.rpartition("/")
        with self._of(uri, "list") as store:
            if found := store.find(uri):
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

    def write(self, uri: str, chunks: Iterable[bytes]) -> None:
        with self._of(uri, "write") as store:
            store.write(uri, chunks)

    def remove(self, folder: str, name: str) -> None:
        with self._of(join(folder, name), "remove") as store:
            store.remove(join(folder, name), folder)

    def download(self, files: dict[str, str], folder: Path) -> None:
        """`files` has the URI for each name."""
        here = _LocalStore(Disk())
        folder.mkdir(parents=True, exist_ok=True)
        in_parallel(
            lambda name: here.write(str(inside(folder, name)), self.read(files[name])), files
        )

    @contextlib.contextmanager
    def _of(self, uri: str, verb: str) -> Iterator[_LocalStore | _S3Store]:
        try:
            if is_local(uri):
                yield self._local
            else:
                with _making_s3_store:
                    store = _s3_store()
                yield store
        except (FileChanged, ImportError, StoreError):
            raise
        except Exception as error:  # botocore's and aiohttp's have no common base.
            missing = isinstance(error, FileNotFoundError)
            why = f"{error}" if not missing or str(error) not in uri else "it does not exist"
            kind = FileNotFoundError if missing else StoreError
            raise kind(f"cannot {verb} {uri}: {why or type(error).__name__}") from None
