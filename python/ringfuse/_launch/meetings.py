"""The launcher's side of the TCP transport's rendezvous: an allgather of a few bytes."""

from __future__ import annotations

from collections.abc import Callable


class Meetings:
    def __init__(self, reply: Callable[[int, bool, bytes], None]) -> None:
        self._reply = reply
        self._open: dict[tuple[int, ...], dict[int, bytes]] = {}
        self._ended: set[int] = set()

    def arrive(self, rank: int, members: tuple[int, ...], payload: bytes) -> None:
        self._open.setdefault(members, {})[rank] = payload
        self._settle(members)

    def note_exit(self, rank: int) -> None:
        self._ended.add(rank)
        for members in list(self._open):
            self._settle(members)

    def _settle(self, members: tuple[int, ...]) -> None:
        arrived = self._open[members]
        gone = self._ended.intersection(members)
        if gone:
            answer = f"the job cannot start: rank {min(gone)} has ended".encode()
        elif len(arrived) == len(members):
            answer = b"".join(arrived[member] for member in members)
        else:
            return
        for rank in self._open.pop(members):
            self._reply(rank, not gone, answer)
