"""A worker's connection to an elastic job's launcher, which alone decides who forms a group.

It is a connection of `_launch/rank_client.py`'s that stays open, on which an empty line is a
heartbeat. The other end is in `_launch/elastic.py`.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import sys
import threading
from typing import Any

from .._base.environment import setting
from .._core import Communicator, RingfuseError, claim_rank, start_heartbeat
from .._launch.rank_client import connect, encode

_LONGEST_REASON = 2000

# What the launcher said of this rank's place, without HOROVOD_. Empty if the job is not elastic.
place: dict[str, int] = {}
_client: _ElasticClient | None = None


class LauncherLost(RuntimeError):
    """No `RingfuseError`, since no reset can mend it."""


class _ElasticClient:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.communicator: Communicator | None = None
        self.hosts_updated = 0
        _, self._timeline = setting("TIMELINE")
        self._group_broken = ""  # Why, once the launcher has said so.
        self._replies: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        try:
            self._socket = connect()
        except OSError as error:
            raise LauncherLost(f"cannot reach the launcher of this elastic job: {error}") from None
        # A descriptor of its own, which Python does not close as it exits.
        self._for_heartbeat = os.dup(self._socket.fileno())
        self._descriptors = [self._for_heartbeat, self._socket.fileno()]
        os.register_at_fork(after_in_child=self._let_go)
        self._earlier_hook, sys.excepthook = sys.excepthook, self._on_uncaught
        threading.Thread(target=self._listen, name="ringfuse-elastic", daemon=True).start()

    def _on_uncaught(self, *exception: Any) -> None:
        """A thread that is no daemon may keep this process, and its heartbeats, going for ever."""
        self._earlier_hook(*exception)
        self.send("failure", {"cause": "exception"})

    def _let_go(self) -> None:
        """A data loader's worker must not hide its parent's death."""
        if self._descriptors:
            self._socket.detach()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def send(self, kind: str, detail: object) -> None:
        with contextlib.suppress(OSError):  # `_listen` hears of it too.
            self._socket.sendall(encode(kind, detail))

    def _ask(self, question: str, detail: object) -> Any:
        self.send(question, detail)
        kind, answer = reply = self._replies.get()
        if kind == "lost":
            self._replies.put(reply)
            raise LauncherLost("the launcher of this elastic job has gone")
        if kind == "dismissed":
            raise SystemExit(0)
        if kind == "called off":
            raise RingfuseError("a worker left the group")
        return answer

    def _listen(self) -> None:
        with contextlib.suppress(OSError), self._socket.makefile("rb") as lines:
            for kind, detail in map(json.loads, lines):
                if kind == "heartbeat":
                    start_heartbeat(self._for_heartbeat, detail)
                elif kind == "hosts updated":
                    self.hosts_updated |= detail
                elif kind == "broken":
                    self._break_group(detail)
                else:
                    if kind == "place":
                        self.hosts_updated, self._group_broken = 0, ""
                    self._replies.put([kind, detail])
        self._replies.put(["lost", None])
        self._break_group("the launcher of this elastic job has gone")

    def _break_group(self, reason: str) -> None:
        with self._lock:
            self._group_broken = reason
            if (communicator := self.communicator) is not None:
                communicator.abort(reason)

    def join(self) -> Communicator:
        """Any rank may die meanwhile, so this goes on until a group has formed."""
        trouble = ""
        while True:
            given, resets = self._ask("join", trouble)
            place.update(given)
            if resets and self._timeline not in ("", "DYNAMIC"):
                stem, suffix = os.path.splitext(self._timeline)
                os.environ["RINGFUSE_TIMELINE"] = f"{stem}.reset{resets}{suffix}"
            os.environ.update({f"HOROVOD_{name}": str(value) for name, value in place.items()})
            try:
                communicator = Communicator.rendezvous(
                    place["RANK"], place["SIZE"], self._allgather
                )
            except RingfuseError as error:
                trouble = str(error)[:_LONGEST_REASON]
                continue
            with self._lock:
                self.communicator = communicator
                if self._group_broken:
                    communicator.abort(self._group_broken)
            return communicator

    def _allgather(self, mine: bytes) -> bytes:
        return bytes.fromhex(self._ask("allgather", {"payload": mine.hex()}))


def is_elastic() -> bool:
    """Whether the launcher of an elastic job started this process."""
    return "RINGFUSE_AGENT_RENDEZVOUS" in os.environ and os.environ.get("HOROVOD_ELASTIC") == "1"


def join() -> Communicator:
    global _client
    claim_rank()
    _client = _client or _ElasticClient()
    return _client.join()


def leave() -> None:
    if _client is not None:
        _client.communicator = None


def send_to_launcher(kind: str, detail: object = None) -> None:
    if _client is not None and _client.owner == os.getpid():
        _client.send(kind, detail)


def end_the_job(error: Exception) -> None:
    # TensorFlow puts a long preamble before the cause.
    send_to_launcher("end the job", str(error)[-_LONGEST_REASON:])


def hosts_updated() -> int:
    """The changes that the launcher has announced for this group, as bits."""
    return 0 if _client is None else _client.hosts_updated
