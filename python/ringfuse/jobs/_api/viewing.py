"""Follows event files in the store for TensorBoard, and starts a viewer beside a job."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ..._base.optional import require
from ..._job_store.records import find_record, job_names
from ..._storage.disk import Stamp
from ..._storage.store import Store, checked_uri, in_parallel, inside, join

_FIELDS = {
    "tensorboard": "TensorBoardOutputConfig",
    "debug": "DebugHookConfig",
    "profiler": "ProfilerConfig",
}


def synced_uri(source: str, folder: str) -> str:
    """The URI that a URI stands for, or that a job of this name syncs that folder to."""
    if source not in job_names() and os.path.isfile(source):
        raise ValueError(f"{source} is a file, where a folder or a job's name belongs")
    if source not in job_names() and ("/" in source or os.path.isdir(source)):
        try:
            return checked_uri(source, Path.cwd())
        except ValueError as error:
            raise ValueError(f"{source} is neither a job's name nor {error}") from None
    request = find_record(source).request()
    if folder not in (synced := request.synced_folders()):
        raise ValueError(f"the job {source} has no {_FIELDS[folder]}")
    if endpoint := request.environment.get("S3_ENDPOINT_URL"):
        os.environ["S3_ENDPOINT_URL"] = endpoint
    return synced[folder].uri


class Follower:
    """Grows a local copy in place, since TensorBoard does not notice a file that is replaced."""

    def __init__(self, uri: str, folder: Path) -> None:
        self._uri = uri
        self._folder = folder
        self._store = Store()
        self._copied: dict[str, Stamp] = {}

    def catch_up(self) -> bool:
        """Returns whether there was anything new."""
        found = self._store.find(self._uri)
        changed = [name for name, stamp in found.items() if self._copied.get(name) != stamp]
        in_parallel(lambda name: self._copy(name, found[name]), changed)
        return bool(changed)

    def _copy(self, name: str, stamp: Stamp) -> None:
        path = inside(self._folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        grows = "tfevents" in path.name and path.exists() and path.stat().st_size <= stamp.size
        with path.open("ab" if grows else "wb") as file:
            file.writelines(self._store.read(join(self._uri, name), file.tell()))
        self._copied[name] = stamp


def tensorboard_beside(job: str) -> contextlib.AbstractContextManager[None]:
    """Says now if TensorBoard is missing. Within the context it runs, in a process of its own."""
    require("tensorboard", "run_tensorboard_locally")
    return _running(job)


@contextlib.contextmanager
def _running(job: str) -> Iterator[None]:
    command = [sys.executable, "-m", "ringfuse", "tensorboard", "--until-eof", job]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as viewer:
        assert viewer.stdout is not None
        print(viewer.stdout.readline(), end="", flush=True)  # So that a notebook shows it too.
        yield
