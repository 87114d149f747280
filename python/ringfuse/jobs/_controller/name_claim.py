"""Keeps two jobs of one name, from any machines, from writing the same files in the store."""

from __future__ import annotations

import contextlib
import os
import threading

from ..._job_store.errors import NameInUse
from ..._job_store.request import Request
from ..._storage.store import PENDING, Store, join

_PREFIX = "claim-"


class NameClaim:
    """A marker holds the name while the job runs, and its outputs do afterwards."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._root = request.body["OutputDataConfig"]["S3OutputPath"]
        self._markers = join(request.name, PENDING)
        self._marker = _PREFIX + os.urandom(8).hex()
        self._lock = threading.Lock()
        self._is_marked = self._is_held = False

    def ensure(self) -> None:
        """Raises `NameInUse`, or the store's error. Of two that race, at most one gets the name."""
        with self._lock:
            if self._is_held:
                return
            Store().write(join(self._root, self._markers, self._marker), [])
            self._is_marked = True
            if taken := self._taken_place():
                self.release()
                raise NameInUse(
                    f"TrainingJobName {self._request.name} is in use: another job has written to "
                    f"{taken}. Choose another name, or remove that folder"
                )
            self._is_held = True

    def release(self) -> None:
        if self._is_marked:
            with contextlib.suppress(OSError):
                Store().remove(self._root, join(self._markers, self._marker))

    def _taken_place(self) -> str | None:
        pending = Store().find(markers := join(self._root, self._markers))
        if any(name.startswith(_PREFIX) and name != self._marker for name in pending):
            return markers
        synced = self._request.synced_folders()
        resumed = join(synced.pop("checkpoints").uri, "") if "checkpoints" in synced else ""
        outputs = join(self._root, self._request.name, "output")
        for uri in (outputs, *(folder.uri for folder in synced.values())):
            try:
                found = [join(uri, name) for name in Store().find(uri)]
            except OSError:
                if uri == outputs:
                    raise
                continue  # The job goes on without a log's store, and warns of it.
            is_within = resumed.startswith(join(uri, "")) and resumed != join(uri, "")
            if any(not (is_within and each.startswith(resumed)) for each in found):
                return uri
        return None
