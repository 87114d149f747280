"""Passes a rank's output, and its requests, on to the launcher."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import socket
from collections.abc import Callable

from ..._base.procfs import descends_from, listen_locally, peer_of
from ..._base.threads import in_thread

PARTIAL_LINE_SECONDS = 0.5
_CHUNK = 1 << 16


def pump(pipe: int, send: Callable[[bytes], None]) -> None:
    """Sends whole lines, so that ranks do not mix theirs, unless one is slow to end."""
    pending, poller = b"", select.poll()
    poller.register(pipe, select.POLLIN)
    while True:
        idle = pending and not poller.poll(1000 * PARTIAL_LINE_SECONDS)
        chunk = b"" if idle else os.read(pipe, _CHUNK)
        pending += chunk
        whole = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        cut = whole if chunk and len(pending) - whole < 16 * _CHUNK else len(pending)
        if cut:
            send(pending[:cut])
            pending = pending[cut:]
        if not chunk and not idle:
            return


class RankSocket:
    """The kernel says who calls, so the rank's environment needs no key."""

    def __init__(self, on_line: Callable[[int, int, bytes], None]) -> None:
        """`on_line` gets a number for the connection, the caller's pid, and each line."""
        self.name = f"ringfuse-rank-{os.urandom(16).hex()}"
        self._on_line = on_line
        self._links: dict[int, socket.socket] = {}
        self._listener = listen_locally(self.name)

    def serve(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            for number in itertools.count():
                in_thread(self._relay, number, self._listener.accept()[0])

    def send(self, connection: int, line: bytes) -> None:
        with contextlib.suppress(KeyError, OSError):
            self._links[connection].sendall(line)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _relay(self, number: int, link: socket.socket) -> None:
        pid, user = peer_of(link)
        with link, link.makefile("rb") as lines:
            if user != os.geteuid() and not descends_from(pid, os.getpid()):
                return
            self._links[number] = link
            with contextlib.suppress(OSError):
                for line in lines:
                    self._on_line(number, pid, line)
            del self._links[number]
            self._on_line(number, pid, b"")
