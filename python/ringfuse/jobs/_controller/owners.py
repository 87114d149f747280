"""Decides whose file is stored where several hosts write one name."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence


class Owners:
    """Of one folder. A name is the first host's, among those that have written it."""

    def __init__(self, hosts: Sequence[str], warn: Callable[[str, str, str], None]) -> None:
        """`warn` hears of each host's first loss: the host, the name, and its owner."""
        self.losers: set[str] = set()
        self.contested: set[str] = set()
        self._order = {host: index for index, host in enumerate(hosts)}
        self._owners: dict[str, str] = {}
        self._warn = warn
        self._lock = threading.Lock()

    def claim(self, host: str, names: Iterable[str]) -> list[str]:
        """Returns those that are the host's."""
        with self._lock:
            return [name for name in names if self._claim(host, name)]

    def _claim(self, host: str, name: str) -> bool:
        if (other := self._owners.setdefault(name, host)) == host:
            return True
        owner, loser = sorted((host, other), key=self._order.__getitem__)
        self._owners[name] = owner
        self.contested.add(name)
        if loser not in self.losers:
            self.losers.add(loser)
            self._warn(loser, name, owner)
        return owner == host
