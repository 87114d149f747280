"""Waits that `synchronize` cannot do: for a time, for either of two, or on another's behalf."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Callable

from .._core import Communicator, ready

_IDLE_SECONDS = 5

_lock = threading.Lock()
_watchers: dict[Communicator, _Watcher] = {}


def end_within(communicator: Communicator, handles: Sequence[int], microseconds: int) -> bool:
    """Does the work for that long, or to the end of a transfer. Says whether they have ended."""
    deadline, seen = time.monotonic_ns() // 1000 + microseconds, 0
    while not all(map(ready, handles)):
        left = deadline - time.monotonic_ns() // 1000
        if left <= 0:
            return False
        seen = communicator.await_completions(seen, left)
    return True


def ends_first(communicator: Communicator, handle: int, other: int) -> bool:
    """Does the work until either has ended. True only if `other` had not when `handle` had."""
    seen = 0
    while not (ready(handle) or ready(other)):
        seen = communicator.await_completions(seen, None)
    return not ready(other)


def is_watching(communicator: Communicator) -> bool:
    return bool(getattr(_watchers.get(communicator), "watched", None))


def when_ended(
    communicator: Communicator, handles: Sequence[int], collect: Callable[[], Any]
) -> Future[Any]:
    """The future of `collect()`, which is called once the operations have ended."""
    future: Future[Any] = Future()
    with _lock:
        watcher = _watchers.get(communicator) or _Watcher(communicator)
        watcher.watched[future] = handles, collect
        watcher.has_work.notify()
    watcher.settle([future])  # If they ended just now, the watcher may have missed it.
    return future


class _Watcher:
    """One thread for all of a communicator's operations, which may end in any order."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self.watched: dict[Future[Any], tuple[Sequence[int], Callable[[], Any]]] = {}
        self.has_work = threading.Condition(_lock)
        threading.Thread(target=self._run, name="ringfuse-watch", daemon=True).start()
        _watchers[communicator] = self

    def settle(self, futures: list[Future[Any]]) -> None:
        """Completes those of `futures` whose operations have ended."""
        with _lock:
            ended = [
                (future, self.watched.pop(future)[1])
                for future in futures
                if future in self.watched and all(map(ready, self.watched[future][0]))
            ]
        for future, collect in ended:
            try:
                future.set_result(collect())
            except Exception as error:
                future.set_exception(error)

    def _run(self) -> None:
        seen = 0
        while True:
            with _lock:
                if not self.has_work.wait_for(lambda: self.watched, _IDLE_SECONDS):
                    del _watchers[self._communicator]
                    return
            seen = self._communicator.await_completions(seen, None)
            self.settle(list(self.watched))
