"""What the launcher knows of its agents and ranks, and which rank is the cause of a failure."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from .addresses import own_addresses
from .calls import Calls
from .channel import Channel
from .interfaces import Network


@dataclass(eq=False)
class Agent:
    channel: Channel
    spawner: str
    hostname: str
    network: Network | None = None  # None in a job on one machine.
    calls: Calls | None = None
    is_connected: bool = True
    defaults: dict[str, str] = field(default_factory=dict)  # For its ranks' variables.

    @functools.cached_property
    def is_local(self) -> bool:
        return self.network is None or self.network[1] in own_addresses()


@dataclass(eq=False)
class Rank:
    number: int
    agent: Agent
    has_started: bool = False
    status: int | None = None
    result: bytes = b""
    exception: str = ""  # One that nothing caught.
    meant_status: int = 0  # Of an exit that may hang, and then be ended by a signal.
    blames_peer: bool = False
    peer_is_silent: bool = False
    is_gone: bool = False  # After a stop: with all that it started, and all its output.

    @property
    def has_failed(self) -> bool:
        return bool(self.status or self.exception or self.meant_status)

    @property
    def is_running(self) -> bool:
        return self.status is None and self.agent.is_connected

    def note_failure(self, report: dict[str, Any]) -> None:
        cause = report["cause"]
        self.blames_peer |= cause in ("peer", "silent peer")
        self.peer_is_silent |= cause == "silent peer"
        self.exception = report.get("text", self.exception)
        self.meant_status = report.get("status", self.meant_status)


def find_culprit(failed: Sequence[Rank], ranks: Collection[Rank]) -> tuple[Rank | None, bool]:
    """The rank at the root of the trouble, and whether that is final. `failed` is in order of time.

    A rank that raises leaves the job before it exits, so its peers' errors may come first.
    """
    if culprit := next((rank for rank in failed if not rank.blames_peer), None):
        return culprit, True
    if not failed:
        return None, True
    suspects = [rank for rank in ranks if not rank.blames_peer]
    may_yet_fail = suspects and all(rank.is_running for rank in suspects)
    return failed[0], not may_yet_fail or any(rank.peer_is_silent for rank in failed)
