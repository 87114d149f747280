"""The supervisor's side of a job's hosts: an agent on each, and the processes that those run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar

from ..._job_store.errors import CROSSING_ERRORS, PlatformFault
from ..._launch.agent.slots import NO_CONTACT
from ..._launch.calls import Calls, ChannelLost, Proxy
from ..._launch.hosts import Host, place_ranks
from ..._launch.launcher import Launcher
from ..._launch.mpi.command import mpirun_command, new_slot_socket
from ..._launch.plan import Plan
from ..._launch.ranks import Agent, Rank
from ..._launch.rendezvous import Reply
from ..._launch.spawn_commands import spawner_name
from .log import Log

_Result = TypeVar("_Result")
_RANKS_MPIRUN = "mpirun of the ranks"


class Observer(Protocol):
    def access_for(self, host: str, is_on_this_machine: bool) -> object:
        """What that host may call."""

    def on_cut_short(self, by_the_stop: bool) -> None:
        """A process ends at a moment that it did not choose: by a stop's signal, or otherwise."""

    def on_failure(self) -> None: ...


class HostPool(Launcher):
    """Its events run on the supervisor's main thread. Any thread may call the hosts."""

    def __init__(
        self, machine_of: Mapping[str, str], grace_seconds: float, log: Log, observer: Observer
    ) -> None:
        self.names = sorted(machine_of)
        self.tags: dict[int | str, str] = {}  # For the log, by rank or by spawner.
        self.grace_seconds = grace_seconds
        self.preempted = ""  # A host whose agent has had a signal, as when its node is taken away.
        self.loss: str | None = None  # Why a host is gone.
        self._machine_of, self._log, self._observer = machine_of, log, observer
        service = "ringfuse.jobs._host.worker"
        plan = Plan([], self.place(self.names), False, grace_seconds=grace_seconds, service=service)
        super().__init__(plan, self)
        self._name_of: dict[str, str] = {}  # By spawner.
        self._agent_of: dict[str, Agent] = {}
        self._awaited: dict[int, Mapping[str, Any]] = {}  # The specs of ranks that need a slot.
        self._is_interrupted = False

    # The hosts.

    def start(self) -> None:
        """Has the agents start, and does not wait for them."""
        for name in self.names:
            spawner = f"{spawner_name(self._machine(name))}, for {name},"
            self._name_of[spawner] = self.tags[spawner] = name
            self._start_agent(spawner, self._machine(name), self._plan.hosts, has_stdin=False)

    def await_hosts(self) -> None:
        def missing() -> list[str]:
            return [name for name in self.names if name not in self._agent_of]

        self.until(
            lambda: not missing() or self.is_troubled() or self._is_interrupted,
            self._seconds_to_start,
        )
        self._server.stop_listening()
        if missing():
            machines = ", ".join(dict.fromkeys(self._machine_of[name] for name in missing()))
            late = f"{machines} did not start within {self._seconds_to_start:g} seconds"
            self.loss = self.loss or str(self._fault or f"{late}; check ssh and the firewall")
            raise ChannelLost
        self._choose_interfaces(with_mpi=True)

    def neighbours_of(self, name: str) -> list[str]:
        """The hosts on its machine, itself among them."""
        ranks = self._machine(name).ranks
        return self.names[ranks.start : ranks.stop]

    def is_local(self, name: str) -> bool:
        return self._machine(name).is_local

    def __getitem__(self, name: str) -> Proxy:
        calls = self._agent_of[name].calls
        assert calls is not None
        return Proxy(calls)

    def live_names(self) -> list[str]:
        agents = self._agent_of
        return [name for name in self.names if (calls := agents[name].calls) and not calls.is_lost]

    def on_each(self, work: Callable[[str, Proxy], _Result]) -> dict[str, _Result]:
        """At once on the hosts that are left. An error is raised only when all have finished."""
        with ThreadPoolExecutor(len(self.names)) as threads:
            outcomes = {name: threads.submit(work, name, self[name]) for name in self.live_names()}
        return {
            name: outcome.result()
            for name, outcome in outcomes.items()
            if not isinstance(outcome.exception(), ChannelLost)
        }

    def on_all(self, work: Callable[[str, Proxy], _Result]) -> dict[str, _Result]:
        """As `on_each`, but the loss of one host ends the work on all."""

        def or_interrupt(name: str, host: Proxy) -> _Result:
            try:
                return work(name, host)
            except ChannelLost:
                self.loss = self.loss or f"lost the host {name}"
                self.interrupt()
                raise

        if len(results := self.on_each(or_interrupt)) < len(self.names):
            raise ChannelLost
        return results

    def interrupt(self) -> None:
        """From any thread: ends the agents. Calls that are under way raise `ChannelLost`."""
        self._is_interrupted = True
        self._server.disconnect()
        self.wake()

    def wake(self) -> None:
        """From any thread: has `until` look at its condition."""
        self._events.put(lambda: None)

    def fail(self, fault: Exception) -> None:
        """From any thread."""
        self._events.put(partial(self._on_fault, fault))

    # Their processes.

    def spawn(self, host: str, number: int, spec: Mapping[str, Any]) -> None:
        self._spawn(self._agent_of[host], number, spec)

    def spawn_under_mpi(
        self, hosts: Sequence[str], specs: Sequence[Mapping[str, Any]], options: Sequence[str]
    ) -> None:
        """Ranks from 0 on, on `hosts`, in which a host's repeats are adjacent."""
        socket = new_slot_socket()
        for number, (host, spec) in enumerate(zip(hosts, specs)):
            self._awaited[number] = {**spec, "takes_slot": True}
            self._agent_of[host].channel.send("expect slot", socket, number)
        plan = dataclasses.replace(
            self._plan, hosts=self.place(hosts), use_mpi=True, mpi_arguments=options
        )
        self._start(_RANKS_MPIRUN, mpirun_command(plan, socket, NO_CONTACT))
        if not self.until(lambda: not self._awaited or self.is_troubled(), self._seconds_to_start):
            self._on_fault(
                PlatformFault(f"mpirun did not start within {self._seconds_to_start:g} s")
            )

    def is_troubled(self) -> bool:
        return bool(self.loss or self._fault or self._failed)

    @property
    def fault(self) -> BaseException | None:
        """What failed around the processes."""
        return self._fault

    def on_output(self, source: int | str, stream: str, text: bytes) -> None:
        self._log.add(source, f"[{self.tags.get(source, 'mpirun')}]<{stream}>:", text)

    def last_words(self, rank: Rank) -> str:
        return self._output.last_words(rank.number)

    def place(self, names: Sequence[str]) -> list[Host]:
        return place_ranks([(self._machine_of[name], 1) for name in names], len(names))

    def _machine(self, name: str) -> Host:
        return next(host for host in self._plan.hosts if self.names.index(name) in host.ranks)

    def _calls_for(self, agent: Agent) -> Calls:
        return Calls(agent.channel, None, CROSSING_ERRORS)

    def _on_agent(self, agent: Agent) -> None:
        super()._on_agent(agent)
        self._name(agent, self._name_of[agent.spawner])

    def _on_slot(self, agent: Agent, number: int) -> None:
        self._spawn(agent, number, self._awaited.pop(number))

    def _name(self, agent: Agent, name: str) -> None:
        assert agent.calls is not None
        agent.calls.target = self._observer.access_for(name, self.is_local(name))
        agent.spawner = f"the agent of {name}"
        self._agent_of[name], self.tags[agent.spawner] = agent, name

    def _on_signalled(self, agent: Agent) -> None:
        self.preempted = self.preempted or self.tags.get(agent.spawner, agent.hostname)

    def _on_agent_end(self, agent: Agent) -> None:
        super()._on_agent_end(agent)
        if not self._is_ending and not self._is_interrupted:
            words = self._output.last_words(agent.spawner)[-500:]
            name = self.tags.get(agent.spawner, agent.hostname)
            self.loss = self.loss or f"lost the host {name}, whose agent ended. {words}".strip()
            self._observer.on_failure()

    def _on_spawner_exit(self, name: str, status: int) -> None:
        # An agent that has called no longer needs its ssh.
        is_early = name == _RANKS_MPIRUN and bool(self._awaited)
        if self._name_of.get(name) not in self._agent_of and (status or is_early):
            self._on_fault(PlatformFault(str(self._failure_of(name, name, status))))

    def _on_request(self, rank: Rank, is_own: bool, kind: str, detail: Any, reply: Reply) -> None:
        if kind == "failure" and detail["cause"] == "exception" and not rank.blames_peer:
            self._observer.on_cut_short(by_the_stop=False)
        super()._on_request(rank, is_own, kind, detail, reply)

    def _on_cut_short(self, rank: Rank, is_killed: bool) -> None:
        self._observer.on_cut_short(by_the_stop=not is_killed)
