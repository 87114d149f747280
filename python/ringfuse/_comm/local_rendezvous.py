"""A rendezvous of one host's ranks, at a Unix socket that admits only their user."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable

from .._base.procfs import is_same_user, listen_locally
from .._core import RingfuseError
from .._launch.channel import receive_exactly

_LIMIT_SECONDS = 60
_RANK_BYTES = 4
_NAME_BYTES = 16


class LocalRendezvous:
    def __init__(self, rank: int, size: int, in_public: Callable[[bytes], bytes]) -> None:
        """`in_public` is an allgather that others may read and join. It carries only a name."""
        self._rank, self._size, self._in_public = rank, size, in_public
        self._links: dict[int, socket.socket] = {}  # Rank 0 has one to each, and they one to it.

    def allgather(self, mine: bytes) -> bytes:
        try:
            if not self._links:
                self._connect()
            if self._rank != 0:
                self._links[0].sendall(mine)
                return receive_exactly(self._links[0], self._size * len(mine))
            links = [self._links[rank] for rank in range(1, self._size)]
            joined = mine + b"".join(receive_exactly(link, len(mine)) for link in links)
            for link in links:
                link.sendall(joined)
            return joined
        except OSError as error:
            raise RingfuseError(
                "LOCAL_WORLD_SIZE equals WORLD_SIZE, so all ranks must be one user's on one host, "
                f"but rank {self._rank} cannot meet the others there: {error}"
            ) from None

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _connect(self) -> None:
        name = os.urandom(_NAME_BYTES)
        if self._rank == 0:
            with listen_locally(_address(name)) as listener:
                self._in_public(name)
                return self._admit(listener)
        self._links[0] = link = socket.socket(socket.AF_UNIX)
        link.settimeout(_LIMIT_SECONDS)
        link.connect(f"\0{_address(self._in_public(name)[:_NAME_BYTES])}")
        if not is_same_user(link):
            raise PermissionError("another user's process claims to be rank 0")
        link.sendall(self._rank.to_bytes(_RANK_BYTES, "big"))

    def _admit(self, listener: socket.socket) -> None:
        deadline = time.monotonic() + _LIMIT_SECONDS
        while len(self._links) < self._size - 1:
            listener.settimeout(max(deadline - time.monotonic(), 1e-3))
            if is_same_user(caller := listener.accept()[0]):
                caller.settimeout(_LIMIT_SECONDS)
                self._links[int.from_bytes(receive_exactly(caller, _RANK_BYTES), "big")] = caller
            else:
                caller.close()


def _address(name: bytes) -> str:
    return f"ringfuse-rendezvous-{name.hex()}"
