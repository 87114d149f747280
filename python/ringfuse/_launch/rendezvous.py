"""The launcher's side of the TCP transport's rendezvous: an allgather of a few bytes, in hex."""

from __future__ import annotations

from collections.abc import Callable

Reply = Callable[[str, object], None]


class Rendezvous:
    def __init__(self) -> None:
        self._open: dict[tuple[int, ...], dict[int, tuple[str, Reply]]] = {}
        self._ended: set[int] = set()

    def arrive(self, rank: int, members: tuple[int, ...], payload: str, reply: Reply) -> None:
        self._open.setdefault(members, {})[rank] = payload, reply
        self._settle(members)

    def note_exit(self, rank: int) -> None:
        self._ended.add(rank)
        for members in list(self._open):
            self._settle(members)

    def _settle(self, members: tuple[int, ...]) -> None:
        arrived = self._open[members]
        if gone := self._ended.intersection(members):
            answer = "called off", f"the job cannot start: rank {min(gone)} has ended"
        elif len(arrived) == len(members):
            answer = "gathered", "".join(arrived[member][0] for member in members)
        else:
            return
        for _, reply in self._open.pop(members).values():
            reply(*answer)
