"""A host's folders that are stored as they grow: TensorBoard's, the debugger's and the like."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from ..._base.threads import in_thread
from ..._launch.calls import ChannelLost
from ..._storage.disk import Disk
from ..._storage.mirror import Mirror
from ..._storage.store import Store, in_parallel

_SECONDS_BETWEEN_SYNCS = 0.5
_LARGEST_SHARE = 0.01  # Of a core, for looking through a folder that has grown large.
_NEVER_FAIL_A_JOB = ("debug", "profiler")


class LogFolders:
    def __init__(
        self,
        store: Store,
        folders: Mapping[str, tuple[Path, str]],
        claim: Callable[[str, list[str]], list[str]],
    ) -> None:
        """`claim` says which of a folder's files are this host's to store."""
        self._mirrors = {name: Mirror(store, *where) for name, where in folders.items()}
        self._claim = claim
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        for path, _ in folders.values():
            path.mkdir(parents=True, exist_ok=True)

    def start(self) -> None:
        self._threads = [in_thread(self._keep_synced, name) for name in self._mirrors]

    def stop(self) -> dict[str, list[str]]:
        """Returns the names of each folder's files."""
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        return {name: list(Disk().find(str(each.folder))) for name, each in self._mirrors.items()}

    def store(self, contested: Mapping[str, list[str]]) -> list[str]:
        """The last pass. Another host may have overwritten the `contested` files on its way out.

        Returns the folders that it could store.
        """
        stored = []

        def store(name: str) -> None:
            mirror = self._mirrors[name]
            mirror.forget(contested[name])
            try:
                mirror.sync(final=True, select=partial(self._claim, name))
                stored.append(name)
            except (OSError, ValueError) as error:
                if name not in _NEVER_FAIL_A_JOB:
                    raise
                print(f"Warning: {error}. The files stay in {mirror.folder}")

        in_parallel(store, self._mirrors)
        return stored

    def _keep_synced(self, name: str) -> None:
        is_failing, cost = False, 0.0
        while not self._stopping.wait(max(_SECONDS_BETWEEN_SYNCS, cost / _LARGEST_SHARE)):
            used = time.thread_time()
            try:
                self._mirrors[name].sync(select=partial(self._claim, name))
                is_failing = False
            except (OSError, ValueError, ChannelLost) as error:
                if not is_failing:
                    print(f"Warning: {error}. Training goes on, and this will be tried again.")
                is_failing = True
            cost = time.thread_time() - used
