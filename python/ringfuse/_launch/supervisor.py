"""Runs a plan to its end, and says whose fault a failure was."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

from .agent import SECONDS_TO_END
from .elastic import ElasticSupervisor
from .meetings import Meetings
from .output import Listener
from .overseer import JobFailed, Overseer
from .plan import Plan
from .starters import starters_for
from .switchboard import Switchboard

# How a rank's error names the peer that caused it.
BLAME = re.compile(r"has been shut down: rank (\d+) (sent no heartbeat)?")
_SECONDS_FOR_THE_BLAMED = 10.0
_SECONDS_FOR_THE_OTHERS = 0.5


def launch(plan: Plan) -> list[bytes]:
    """Returns each rank's result, if the plan is a call. No process is left, whatever happens."""
    if plan.elastic is None:
        return Supervisor(plan).run()
    return ElasticSupervisor(plan, plan.elastic).run()


class Supervisor(Overseer):
    """For a job whose ranks are fixed."""

    def __init__(self, plan: Plan, listener: Listener | None = None) -> None:
        super().__init__(plan, listener)
        self._listener = listener
        self._meetings = Meetings(lambda rank, *reply: self._tell(rank, "met", rank, *reply))
        self._hosts: dict[int, str] = {}
        self._statuses: dict[int, int] = {}  # In the order of ending.
        self._results: dict[int, bytes] = {}
        self._switchboards.append(Switchboard(plan.hosts, self._serve))

    def _watch(self) -> None:
        board = self._switchboards[0]
        for starter in starters_for(self._plan, board.addresses, board.port, board.secret):
            self._start(starter)
        size = self._plan.size
        if not self._until(
            lambda: len(self._hosts) == size or self._troubled(), self._seconds_to_start
        ):
            late = [h.name for h in self._plan.hosts if not self._hosts.keys() >= set(h.ranks)]
            raise JobFailed(
                f"the ranks on {', '.join(late)} did not start within {self._seconds_to_start:g} "
                "seconds; check ssh and the firewall, or raise --start-timeout"
            )
        board.stop_listening()
        self._until(lambda: self._troubled() or not self._agents)
        # Open MPI 4.1's mpirun can deadlock after its last rank has gone.
        self._until(lambda: self._troubled() or not self._starters, SECONDS_TO_END)
        # A rank that raises says goodbye before it exits, so its peers' errors may come first.
        self._until(lambda: self._culprit()[1] or not self._agents, _SECONDS_FOR_THE_BLAMED)
        # The others are about to raise errors that say what they were waiting for.
        self._until(
            lambda: self._fault is not None or len(self._statuses) == size, _SECONDS_FOR_THE_OTHERS
        )

    def _troubled(self) -> bool:
        return self._fault is not None or any(self._statuses.values())

    def _culprit(self) -> tuple[int | None, bool]:
        """The failed rank at the root of the trouble, and whether that is final."""
        rank = next((rank for rank, status in self._statuses.items() if status), None)
        if rank is None:
            return None, True
        seen = {rank}
        while blamed := BLAME.findall(self._output.last_words(rank)):
            peer, is_frozen = int(blamed[-1][0]), bool(blamed[-1][1])
            if peer in seen or not self._statuses.get(peer):
                return rank, is_frozen or peer in self._statuses or peer not in self._agents
            seen.add(rank := peer)
        return rank, True

    def _failure(self) -> Callable[[], BaseException] | None:
        rank, fault = self._culprit()[0], self._fault
        if rank is not None:
            return partial(
                self._failure_of, rank, f"rank {rank} on {self._hosts[rank]}", self._statuses[rank]
            )
        return None if fault is None else lambda: fault

    def _outcome(self) -> list[bytes]:
        return [self._results[rank] for rank in range(self._plan.size)]

    def _starters_end_unaided(self) -> bool:
        return len(self._hosts) == self._plan.size

    def _on_starter_exit(self, name: str, status: int) -> None:
        too_soon = not self._starters and len(self._hosts) < self._plan.size
        if status or too_soon:
            self._on_fault(self._failure_of(name, name, status))

    def _serve(self, agent: Connection) -> None:
        first_rank, host = agent.recv()
        ranks: dict[int, dict[str, str]] = {first_rank: {}}
        if not self._plan.use_mpi:
            placed = next(each for each in self._plan.hosts if first_rank in each.ranks)
            ranks = {rank: self._plan.variables_of(rank) for rank in placed.ranks}
        self._events.put(partial(self._on_hello, agent, host, ranks))
        try:
            for kind, *details in self._messages_from(agent):
                handler = self._meetings.arrive if kind == "meet" else self._on_exit
                self._events.put(partial(handler, *details))
        finally:
            self._events.put(partial(self._on_goodbye, host, list(ranks)))
        self._all_stopped.wait()  # The agent stays for as long as the connection does.

    def _on_hello(self, agent: Connection, host: str, ranks: dict[int, dict[str, str]]) -> None:
        companion = () if host in self._hosts.values() else self._plan.companion
        self._hosts.update(dict.fromkeys(ranks, host))
        self._give_orders(agent, ranks, len(ranks), companion)

    def _on_exit(self, rank: int, status: int, result: bytes) -> None:
        self._statuses[rank] = status
        self._results[rank] = result
        self._meetings.note_exit(rank)
        if self._listener is not None:
            self._listener.on_exit(rank, status, self._output.last_words(rank))

    def _on_goodbye(self, host: str, ranks: list[int]) -> None:
        for rank in ranks:
            del self._agents[rank]
            if rank not in self._statuses:
                self._on_fault(JobFailed(f"lost the agent of rank {rank} on {host}"))
