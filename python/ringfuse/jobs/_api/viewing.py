"""Follows event files in the store for TensorBoard, and starts a viewer beside a job."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ..._base.optional import require
from ..._storage.disk import Stamp
from ..._storage.store import Store, in_parallel, inside, join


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
