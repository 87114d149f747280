"""Which slots of an elastic job get a worker, and which workers make the next group."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .elasticity import Elasticity
from .hosts import Host

_MOST_DOUBLINGS = 32


@dataclass(eq=False)
class Worker:
    """A process, which has a rank in each group that it is in."""

    number: int
    host: str
    slot: int
    age: float = 0  # These two count only the seconds in which the launcher was listening.
    silence: float | None = None  # None unless heartbeats are due.
    waiting: bool = False  # For a group.
    admitted: bool = False  # To any group so far.
    has_state: bool = False
    training: bool = False  # Its function under `run` has not returned.
    raised: bool = False  # An exception that nothing caught. Its heartbeats count no more.
    dismissed: bool = False
    hung_up: bool = False  # It is ending, and its status is yet to come.

    def __str__(self) -> str:
        return f"worker {self.number} on {self.host}"

    @property
    def is_starting(self) -> bool:
        return not (self.waiting or self.admitted or self.hung_up)


class Roster:
    def __init__(self, limits: Elasticity) -> None:
        self._limits = limits
        self.hosts: dict[str, Host] = {}
        self.workers: dict[int, Worker] = {}  # Those that are alive, the eldest first.
        self.group: list[Worker] = []  # By rank, with the dead.
        self.has_hired = False
        self._numbers = itertools.count()
        self._resting: dict[str, list[float]] = collections.defaultdict(list)  # Until when.
        self._losses: collections.Counter[str] = collections.Counter()

    def set_hosts(self, hosts: Iterable[Host]) -> None:
        """A host that has been away may be a new machine, so its losses are forgotten."""
        self.hosts = {host.name: host for host in hosts}
        for name in self._resting.keys() - self.hosts.keys():
            del self._resting[name], self._losses[name]

    def slots_of(self, host: str) -> int:
        return len(self.hosts[host].ranks) if host in self.hosts else 0

    def is_wanted(self, worker: Worker) -> bool:
        return worker.slot < self.slots_of(worker.host)

    def vacancies(self, now: float) -> list[tuple[str, int]]:
        """A host's lowest slots come first, whichever were lost, so that a new worker's local
        rank is its slot, and names a GPU that no survivor has."""
        wanted = list(filter(self.is_wanted, self.workers.values()))
        found = []
        for name in self.hosts:
            taken = {worker.slot for worker in wanted if worker.host == name}
            self._resting[name] = [until for until in self._resting[name] if until > now]
            free = [slot for slot in range(self.slots_of(name)) if slot not in taken]
            found += [(name, slot) for slot in free[: max(0, len(free) - len(self._resting[name]))]]
        return found[: max(0, self._limits.max_size - len(wanted))]

    def hire(self, host: str, slot: int) -> Worker:
        worker = Worker(next(self._numbers), host, slot)
        self.workers[worker.number], self.has_hired = worker, True
        return worker

    def lose(self, worker: Worker, now: float) -> None:
        """That costs its host a slot: for a time that doubles with each loss, or for good."""
        del self.workers[worker.number]
        if worker.dismissed or not self.is_wanted(worker):
            return
        least, most = self._limits.cooldown_range or (math.inf, math.inf)
        rest = min(most, least * 2 ** min(self._losses[worker.host], _MOST_DOUBLINGS))
        self._losses[worker.host] += 1
        self._resting[worker.host].append(now + rest)

    def members(self) -> list[Worker]:
        """Those of the group that may be in the next."""
        return [each for each in self.group if each.number in self.workers and not each.hung_up]

    def leavers(self) -> list[Worker]:
        """Members whose slots were taken away. They stay while nobody else has the state."""
        members = self.members()
        if not any(each.has_state and self.is_wanted(each) for each in members):
            return []
        return [each for each in members if not self.is_wanted(each)]

    def newcomers(self) -> list[Worker]:
        """Those that are ready, and whose hosts' lower slots are too."""
        ready = [w for w in self.workers.values() if not w.is_starting and not w.hung_up]
        starting = [worker for worker in self.workers.values() if worker.is_starting]
        return [
            worker
            for worker in ready
            if not worker.admitted
            and not any(w.host == worker.host and w.slot < worker.slot for w in starting)
        ]

    def _close_gap_below(self, newcomer: Worker) -> None:
        """Its first local rank picks its GPU, so that must be its slot."""
        taken = {w.slot for w in self.workers.values() if w.host == newcomer.host and not w.hung_up}
        newcomer.slot = min({*range(newcomer.slot)} - taken, default=newcomer.slot)

    def form_group(self, workers: Sequence[Worker]) -> Iterator[tuple[Worker, dict[str, int]]]:
        """Gives each worker its place. Rank 0 is the eldest that has the state."""
        is_first = not self.group
        self.group = sorted(workers, key=lambda worker: (not worker.has_state, worker.number))
        for worker in sorted(workers, key=lambda worker: worker.slot):
            if not worker.admitted:
                self._close_gap_below(worker)
        slots = collections.defaultdict(list)
        for worker in self.group:
            worker.waiting, worker.admitted = False, True
            worker.has_state |= is_first
            slots[worker.host].append(worker.slot)
        for rank, worker in enumerate(self.group):
            local_rank = sorted(slots[worker.host]).index(worker.slot)
            across = [host for host, its in slots.items() if len(its) > local_rank]
            yield (
                worker,
                {
                    "RANK": rank,
                    "SIZE": len(self.group),
                    "LOCAL_RANK": local_rank,
                    "LOCAL_SIZE": len(slots[worker.host]),
                    "CROSS_RANK": across.index(worker.host),
                    "CROSS_SIZE": len(across),
                },
            )
