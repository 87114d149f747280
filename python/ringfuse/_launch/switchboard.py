"""The port at which a job's agents call the launcher."""

from __future__ import annotations

import contextlib
import secrets
import socket
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

from .agent import authenticate, in_thread
from .hosts import Host, address_towards

_LOOPBACK = "127.0.0.1"


class Switchboard:
    """Runs `serve`, on a thread of its own, for each caller that has the secret."""

    def __init__(
        self, hosts: Sequence[Host], serve: Callable[[Connection], None], secret: str = ""
    ) -> None:
        remote = [host.name for host in hosts if not host.is_local]
        routes = [*filter(None, map(address_towards, remote)), socket.gethostname()]
        self.addresses = list(dict.fromkeys(routes)) if remote else [_LOOPBACK]
        self.secret = secret or secrets.token_hex(32)
        self._serve = serve
        self._links: set[socket.socket] = set()
        self._listener = socket.create_server(
            ("" if remote else _LOOPBACK, 0), backlog=socket.SOMAXCONN
        )
        self.port: int = self._listener.getsockname()[1]
        self._accepting = in_thread(self._accept)

    def stop_listening(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting.join()
        self._listener.close()

    def close(self) -> None:
        self.stop_listening()
        for link in self._links.copy():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link = self._listener.accept()[0]
                self._links.add(link)
                in_thread(self._answer, link)

    def _answer(self, link: socket.socket) -> None:
        ended = contextlib.suppress(EOFError, OSError)
        with link, ended, authenticate(link, self.secret, as_launcher=True) as connection:
            self._serve(connection)
        self._links.discard(link)
