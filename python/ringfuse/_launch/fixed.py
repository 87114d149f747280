"""Runs a job whose ranks are fixed, and says whose fault a failure was."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from . import torchrun
from .command import CommandLauncher
from .hosts import Host
from .launcher import JobFailed
from .mpi.command import mpirun_command, new_slot_socket
from .plan import Plan
from .ranks import Agent
from .spawn_commands import spawner_name


class FixedLauncher(CommandLauncher):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._hosts: dict[str, Host] = {}  # By the name of its spawner.
        self._places: dict[int, Agent] = {}  # By rank.
        self._loss: JobFailed | None = None
        self._master = torchrun.choose_master(plan.hosts)

    def _watch(self) -> Callable[[], BaseException] | None:
        plan = self._plan
        if plan.use_mpi:
            contact = self._server.contact_for(plan.hosts)
            self._start("mpirun", mpirun_command(plan, new_slot_socket(), contact))
        else:
            self._hosts = {spawner_name(host): host for host in plan.hosts}
            for name, host in self._hosts.items():
                self._start_agent(name, host, plan.hosts, plan.gives_stdin and 0 in host.ranks)
        if not self.until(lambda: self._all_placed() or self._troubled(), self._seconds_to_start):
            late = [host.name for host in plan.hosts if not self._places.keys() >= set(host.ranks)]
            raise JobFailed(
                f"the ranks on {', '.join(late)} did not start within {self._seconds_to_start:g} "
                "seconds; check ssh and the firewall, or raise --start-timeout"
            )
        self._server.stop_listening()
        if not self._troubled():
            self._choose_interfaces(plan.use_mpi)
            for number, agent in sorted(self._places.items()):
                self._spawn(agent, number, self._spec_of(number, agent))
        self.until(lambda: self._troubled() or all(r.status == 0 for r in self.ranks.values()))
        culprit = self.await_culprit()
        if culprit is not None and not (culprit.blames_peer and self._loss):
            name = f"rank {culprit.number} on {culprit.agent.hostname}"
            return partial(self._failure_of, culprit.number, name, culprit.status or 1)
        fault = self._loss or self._fault
        return None if fault is None else lambda: fault

    def _all_placed(self) -> bool:
        return len(self._places) == self._plan.size

    def _troubled(self) -> bool:
        return bool(self._fault or self._loss or self._failed)

    def _results(self) -> list[bytes]:
        return [self.ranks[number].result for number in range(self._plan.size)]

    def _spawners_end_unaided(self) -> bool:
        return bool(self.ranks)

    def _on_spawner_exit(self, name: str, status: int) -> None:
        # An agent that has called no longer needs its ssh.
        has_called = name in self._hosts and any(agent.spawner == name for agent in self._agents)
        too_soon = not self._all_placed()
        if not has_called and (status or too_soon):
            self._on_fault(self._failure_of(name, name, status))

    def _on_agent(self, agent: Agent) -> None:
        super()._on_agent(agent)
        if self._hosts:
            self._places |= dict.fromkeys(self._hosts[agent.spawner].ranks, agent)

    def _on_slot(self, agent: Agent, number: int) -> None:
        self._places[number] = agent

    def _spec_of(self, number: int, agent: Agent) -> dict[str, Any]:
        variables = torchrun.variables_of(number, self._plan.hosts) | self._master
        if not self._plan.use_mpi:
            variables = self._plan.variables_of(number) | variables
        # mpirun may have placed the ranks otherwise than planned.
        neighbours = sorted(rank for rank, its in self._places.items() if its is agent)
        variables["LOCAL_RANK"] = str(neighbours.index(number))
        variables["LOCAL_WORLD_SIZE"] = str(len(neighbours))
        return self._plan.spec(number, variables, len(neighbours))

    def _on_agent_end(self, agent: Agent) -> None:
        for number, its in self._places.items():
            is_over = number in self.ranks and not self.ranks[number].is_running
            if its is agent and not is_over and self._loss is None:
                self._loss = JobFailed(f"lost the agent of rank {number} on {agent.hostname}")
        super()._on_agent_end(agent)
