"""The one connection between the launcher and a host's agent: messages of plain data, both ways."""

from __future__ import annotations

import contextlib
import marshal
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any, Protocol

TOKEN_BYTES = 32
HANDSHAKE_SECONDS = 10
_LENGTH = struct.Struct("!Q")
_LARGEST_READ = 1 << 20


class Stream(Protocol):
    def recv(self, size: int, /) -> bytes: ...
    def sendall(self, data: bytes, /) -> None: ...


def receive_exactly(stream: Stream, size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := stream.recv(min(size, _LARGEST_READ))):
            raise ConnectionError("the other end has closed the connection")
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


class Channel:
    """Any thread may send, and one receives. Unlike pickle, marshal calls nothing as it loads."""

    def __init__(self, link: socket.socket, stream: Stream | None = None) -> None:
        """`stream` is the TLS over `link`, if that crosses a network."""
        link.settimeout(None)
        self.link = link
        self._stream = stream or link
        self._sending = threading.Lock()

    def send(self, *message: Any) -> None:
        data = marshal.dumps(message)
        with self._sending, contextlib.suppress(OSError):  # The receiving thread hears of a loss.
            self._stream.sendall(_LENGTH.pack(len(data)) + data)

    def messages(self) -> Iterator[tuple[Any, ...]]:
        """Until the connection ends."""
        while True:
            try:
                [size] = _LENGTH.unpack(receive_exactly(self._stream, _LENGTH.size))
                data = receive_exactly(self._stream, size)
            except OSError:
                return
            yield marshal.loads(data)

    def close(self) -> None:
        """From any thread."""
        with contextlib.suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)
