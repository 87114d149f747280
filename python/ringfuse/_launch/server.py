"""Where a job's agents call the launcher.

Nothing secret passes through ssh's or mpirun's hands. An agent is told the fingerprint of the
launcher's certificate. It makes up a token, prints the token's hash, which its spawner carries
back, and gives the token itself only inside the channel.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .._base.procfs import listen_locally
from .._base.threads import in_thread
from .addresses import address_towards
from .channel import HANDSHAKE_SECONDS, TOKEN_BYTES, Channel, Stream, receive_exactly
from .hosts import Host

if TYPE_CHECKING:
    import ssl

_ANNOUNCEMENT = re.compile(rb"ringfuse-agent ([0-9a-f]{64})")
_SECONDS_FOR_AN_ANNOUNCEMENT = 30


class AgentServer:
    """Runs `serve(channel, spawner's name)`, on a thread of its own, for each agent."""

    def __init__(self, serve: Callable[[Channel, str], None]) -> None:
        self._serve = serve
        self._announced: dict[str, str] = {}  # The spawner's name, by the hash of a token.
        self._changed = threading.Condition()
        self._links: set[socket.socket] = set()
        self._listeners: list[tuple[socket.socket, threading.Thread]] = []
        self._name = ""
        self._port, self._fingerprint = 0, ""

    def contact_for(self, hosts: Sequence[Host]) -> str:
        """Tells their agents how to call. A job on one machine opens no port."""
        if not (remote := [host.name for host in hosts if not host.is_local]):
            if not self._name:
                self._name = f"ringfuse-launcher-{secrets.token_hex(16)}"
                self._listen(listen_locally(self._name), None)
            return self._name
        if not self._port:
            from .tls import new_server_context  # Here, since it is slow to import.

            context, self._fingerprint = new_server_context()
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            listener = socket.create_server(
                ("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
            )
            self._port = listener.getsockname()[1]
            self._listen(listener, context)
        routes = [*filter(None, map(address_towards, remote)), socket.gethostname()]
        return ",".join([self._fingerprint, str(self._port), *dict.fromkeys(routes)])

    def take_announcement(self, spawner: str, line: bytes) -> bool:
        """Returns whether this line of a spawner's output was one."""
        if found := _ANNOUNCEMENT.search(line):
            with self._changed:
                self._announced[found[1].decode()] = spawner
                self._changed.notify_all()
        return found is not None

    def stop_listening(self) -> None:
        while self._listeners:
            listener, accepting = self._listeners.pop()
            listener.shutdown(socket.SHUT_RDWR)
            accepting.join()
            listener.close()

    def disconnect(self) -> None:
        """From any thread."""
        for link in self._links.copy():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _listen(self, listener: socket.socket, context: ssl.SSLContext | None) -> None:
        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    self._links.add(link := listener.accept()[0])
                    in_thread(self._answer, link, context)

        self._listeners.append((listener, in_thread(accept)))

    def _answer(self, link: socket.socket, context: ssl.SSLContext | None) -> None:
        with link, contextlib.suppress(OSError):
            link.settimeout(HANDSHAKE_SECONDS)
            stream: Stream = link
            if context is not None:
                from .tls import TlsStream

                stream = TlsStream(link, context)
            digest = hashlib.sha256(receive_exactly(stream, TOKEN_BYTES)).hexdigest()
            with self._changed:
                self._changed.wait_for(
                    lambda: digest in self._announced, _SECONDS_FOR_AN_ANNOUNCEMENT
                )
                spawner = self._announced.pop(digest, None)
            if spawner is not None:
                self._serve(Channel(link, stream), spawner)
        self._links.discard(link)
