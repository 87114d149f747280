"""Runs an elastic job: starts and drops workers, and forms each group from those that wait.

A group forms only here, and only when all of the last one's members that are alive have left it. So
two groups never train at once, and a worker that was dropped has nothing to come back to.
"""

from __future__ import annotations

import dataclasses
import json
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._base.threads import in_thread
from .command import CommandLauncher
from .discovery import discover
from .elasticity import HEARTBEAT_VARIABLE, Elasticity
from .launcher import JobFailed, how_it_ended
from .plan import Plan
from .rank_client import ADDED, REMOVED
from .ranks import Agent, Rank
from .rendezvous import Rendezvous, Reply
from .roster import Roster, Worker
from .spawn_commands import spawner_name

_TICK_SECONDS = 0.1
_SECONDS_BETWEEN_DISCOVERIES = 1
_BEATS_PER_TIMEOUT = 8
# So that workers that start together cost one reset.
_SECONDS_FOR_STRAGGLERS = 5
_MOST_TRIES_TO_CONNECT = 2
_SECONDS_TO_FIRST_REMINDER, _SECONDS_BETWEEN_REMINDERS = 5, 60


class ElasticLauncher(CommandLauncher):
    _RANK = "worker"

    def __init__(self, plan: Plan, limits: Elasticity) -> None:
        variables = {
            "HOROVOD_ELASTIC": "1",
            f"HOROVOD_{HEARTBEAT_VARIABLE}": str(limits.heartbeat_timeout),
        }
        super().__init__(dataclasses.replace(plan, variables={**plan.variables, **variables}))
        self._limits = limits
        self._roster = Roster(limits)
        self._spawner_of: dict[str, str] = {}  # By host, while it has workers.
        self._connections: dict[int, int] = {}  # The one that each worker keeps open.
        self._returned: dict[int, bytes] = {}  # The results of the workers that ended well.
        self._lost: set[int] = set()  # Workers that failed by no fault of their script.
        self._failures: dict[int, Callable[[], BaseException]] = {}  # In the order of ending.
        self._groups = 0
        self._expected: tuple[int, ...] = ()  # At the latest group's rendezvous.
        self._announced = 0
        self._troubles: list[tuple[Worker, str]] = []  # In connecting the latest group.
        self._failed_tries = 0
        self._seconds_held_back = 0.0
        self._seconds_short = 0.0
        self._seconds_to_reminder: float = _SECONDS_TO_FIRST_REMINDER

    def _watch(self) -> Callable[[], BaseException] | None:
        hosts, script = self._plan.hosts, self._limits.discovery_script
        if script is not None:
            hosts = discover(script, self._limits.slots_per_host)
            in_thread(self._keep_discovering, script)
        self._roster.set_hosts(hosts)
        last = time.monotonic()
        while True:
            now = time.monotonic()
            # Time in which the launcher was stopped, or held up by its output, counts for nobody.
            elapsed = 0 if self._output.is_writing() else min(now - last, 2 * _TICK_SECONDS)
            last = now
            self._check_deadlines(elapsed)
            if self._fault is not None or self._is_over():
                return self._failure()
            self._fill_slots()
            self._review_group(elapsed)
            self._run_event(_TICK_SECONDS)
            while self._run_event(0):  # Heartbeats are many, and a review takes in every worker.
                pass

    def _is_over(self) -> bool:
        roster = self._roster
        if roster.group:
            return not any(worker.number in roster.workers for worker in roster.group)
        return bool(self._returned or self._failures) and not roster.workers

    def _failure(self) -> Callable[[], BaseException] | None:
        if (fault := self._fault) is not None:
            return lambda: fault
        last_group = {worker.number for worker in self._roster.group} or self._failures.keys()
        # Whoever has returned from the function has had every step that was committed.
        failed = last_group - self._lost if self._is_finishing() else last_group
        return next((why for number, why in self._failures.items() if number in failed), None)

    def _results(self) -> list[bytes]:
        numbers = [worker.number for worker in self._roster.group] or sorted(self._returned)
        return [self._returned[number] for number in numbers if number in self._returned]

    def _spawners_end_unaided(self) -> bool:
        return False  # One may lead to a host that is cut off.

    def _note(self, text: str) -> None:
        self._output.from_spawner("", f"ringfuse: {text}\n".encode(errors="replace"))

    def _give_up(self, reason: str) -> None:
        last = next(reversed(self._failures.values()), None)
        cause = last() if last else None
        status = cause.status if isinstance(cause, JobFailed) else 1
        self._on_fault(JobFailed(f"{reason}. The last loss: {cause}" if cause else reason, status))

    # Hosts and workers.

    def _keep_discovering(self, script: str) -> None:
        complaint = ""
        while not self._is_ending:
            time.sleep(_SECONDS_BETWEEN_DISCOVERIES)
            try:
                hosts = discover(script, self._limits.slots_per_host)
                self._events.put(partial(self._roster.set_hosts, hosts))
                complaint = ""
            except ValueError as error:
                if complaint != (complaint := str(error)):
                    self._events.put(partial(self._note, f"keeping the hosts: {complaint}"))

    def _is_finishing(self) -> bool:
        return any(w.number in self._returned and not w.training for w in self._roster.group)

    def _fill_slots(self) -> None:
        roster = self._roster
        for worker in list(roster.workers.values()):
            if not worker.admitted and not roster.is_wanted(worker):
                self._let_go(worker)
        vacancies = [] if self._is_finishing() else roster.vacancies(time.monotonic())
        if not roster.has_hired and len(vacancies) < self._limits.first_size:
            return
        for host, slot in vacancies:
            self._start_worker(roster.hire(host, slot))

    def _agent_on(self, host: str) -> Agent | None:
        return next((a for a in self._agents if a.spawner == self._spawner_of.get(host)), None)

    def _start_worker(self, worker: Worker) -> None:
        self._output.open_files(worker.number)
        if agent := self._agent_on(worker.host):
            self._spawn_worker(agent, worker)
        elif worker.host not in self._spawner_of:
            host = self._roster.hosts[worker.host]
            name = self._spawner_of[host.name] = (
                f"{spawner_name(host)}, for worker {worker.number},"
            )
            self._start_agent(name, host, [host], self._plan.gives_stdin and worker.number == 0)

    def _spawn_worker(self, agent: Agent, worker: Worker) -> None:
        variables = {"HOROVOD_HOSTNAME": worker.host, "HOROVOD_LOCAL_RANK": str(worker.slot)}
        local_size = max(1, min(self._roster.slots_of(worker.host), self._limits.max_size))
        self._spawn(agent, worker.number, self._plan.spec(worker.number, variables, local_size))

    def _workers_of(self, spawner: str) -> list[Worker]:
        workers = self._roster.workers.values()
        return [worker for worker in workers if self._spawner_of.get(worker.host) == spawner]

    def _check_deadlines(self, elapsed: float) -> None:
        deadline, timeout = self._limits.heartbeat_timeout, self._limits.timeout
        for worker in list(self._roster.workers.values()):
            worker.age += elapsed
            rank = self.ranks.get(worker.number)
            if worker.silence is not None:
                worker.silence += elapsed
                if worker.silence > deadline and worker.raised:
                    self._drop(worker, f"raised, and did not exit within {deadline} s")
                elif worker.silence > deadline:
                    self._drop(
                        worker, f"sent no heartbeat for {deadline} s: it is frozen or cut off"
                    )
            elif not (rank and rank.has_started) and worker.age > self._seconds_to_start:
                self._drop(worker, f"did not start within {self._seconds_to_start:g} s")
            elif worker.is_starting and worker.age > timeout:
                self._drop(worker, f"did not call init within {timeout} s")

    def _let_go(self, worker: Worker) -> None:
        """Ends all its processes, if its host can be reached. Nothing that it says counts again."""
        if rank := self.ranks.pop(worker.number, None):
            self.stop_ranks([rank], signal.SIGKILL, 0)
        agent = self._lose(worker)
        if agent is not None:  # It may be cut off, so the end of the job does not wait for it.
            self._agents.remove(agent)

    def _lose(self, worker: Worker) -> Agent | None:
        """Returns its agent, if that has no worker left. A later one then gets a new agent."""
        self._roster.lose(worker, time.monotonic())
        self._rendezvous.note_exit(worker.number)
        if any(other.host == worker.host for other in self._roster.workers.values()):
            return None
        if agent := self._agent_on(worker.host):
            agent.channel.send("quit")
        del self._spawner_of[worker.host]
        return agent

    def _drop(
        self, worker: Worker, what: str, failure: Callable[[], JobFailed] | None = None
    ) -> None:
        rank = self.ranks.get(worker.number)
        has_own_status = rank is not None and (rank.status or 0) > 0 and not worker.training
        if not worker.raised and not has_own_status:
            self._lost.add(worker.number)
        self._let_go(worker)
        self._failures[worker.number] = failure or partial(JobFailed, f"{worker} {what}")
        self._note(f"{worker} {what}")
        if worker in self._roster.group:  # The news of it may have no other way to some.
            for member in self._roster.members():
                self._send(member, "broken", f"{worker} {what}")

    # Groups.

    def _review_group(self, elapsed: float) -> None:
        roster = self._roster
        for worker in roster.leavers():
            if worker.waiting:
                self._send(worker, "dismissed", None)
                worker.hung_up = worker.dismissed = True
                roster.group.remove(worker)
        members = roster.members()
        if not all(member.waiting for member in members):
            self._name_latecomers(members, elapsed)
            return self._announce_changes(elapsed)
        self._seconds_to_reminder = _SECONDS_TO_FIRST_REMINDER
        if roster.group and not any(member.has_state for member in members):
            return self._end_without_state()
        workers = members if self._is_finishing() else members + roster.newcomers()
        is_starting = not roster.group and any(w.is_starting for w in roster.workers.values())
        if not is_starting and len(workers) >= (
            1 if self._is_finishing() else self._limits.min_size
        ):
            return self._form(workers)
        self._wait_for_workers(len(workers), 0 if is_starting else elapsed)

    def _name_latecomers(self, members: list[Worker], elapsed: float) -> None:
        """They are waited for without limit, since they may be only slow."""
        if any(member.waiting for member in members):
            self._seconds_to_reminder -= elapsed
        if self._seconds_to_reminder < 0:
            self._seconds_to_reminder = _SECONDS_BETWEEN_REMINDERS
            late = ", ".join(str(member) for member in members if not member.waiting)
            self._note(f"the reset waits for the next collective of {late}")

    def _announce_changes(self, elapsed: float) -> None:
        roster = self._roster
        changes = REMOVED if roster.leavers() else 0
        if roster.newcomers():
            self._seconds_held_back += elapsed
            more_to_come = any(worker.is_starting for worker in roster.workers.values())
            if not more_to_come or self._seconds_held_back > _SECONDS_FOR_STRAGGLERS:
                changes |= ADDED
        if changes & ~self._announced:
            self._announced |= changes
            for member in roster.members():
                self._send(member, "hosts updated", changes)

    def _end_without_state(self) -> None:
        roster = self._roster
        if self._is_finishing():
            for member in roster.members():
                self._let_go(member)
        elif roster.members() and not any(w.has_state for w in roster.workers.values()):
            self._give_up("no worker that has the job's state is left")

    def _wait_for_workers(self, ready: int, elapsed: float) -> None:
        limits, roster = self._limits, self._roster
        needed = limits.min_size if roster.has_hired else limits.first_size
        may_grow = limits.discovery_script is not None or limits.cooldown_range is not None
        if not may_grow and len(roster.workers) < needed and (ready or self._failures):
            return self._give_up(f"fewer workers are left than the {needed} of --min-np")
        if self._seconds_short <= 1 < self._seconds_short + elapsed:
            self._note(f"waiting for hosts: {ready} workers are ready, and {needed} are needed")
        self._seconds_short += elapsed
        if self._seconds_short > limits.timeout:
            self._give_up(
                f"{needed} workers are needed, and the hosts did not have that many slots within "
                f"the {limits.timeout} s of --elastic-timeout"
            )

    def _form(self, workers: list[Worker]) -> None:
        has_failed = self._troubles and set(workers) == set(self._roster.group)
        self._failed_tries = self._failed_tries + 1 if has_failed else 0
        if self._failed_tries >= _MOST_TRIES_TO_CONNECT:
            worker, trouble = self._troubles[0]
            return self._drop(worker, f"cannot connect to the others: {trouble}")
        if self._groups > self._limits.reset_limit:
            return self._give_up(
                f"the job has used the {self._limits.reset_limit} resets of --reset-limit"
            )
        self._groups += 1
        self._rendezvous, self._troubles = Rendezvous(), []
        self._announced, self._seconds_held_back, self._seconds_short = 0, 0, 0
        for worker, place in self._roster.form_group(workers):
            self._send(worker, "place", [place, self._groups - 1])
        self._expected = tuple(worker.number for worker in self._roster.group)
        if self._groups > 1:
            numbers = ", ".join(map(str, self._expected))
            self._note(f"reset {self._groups - 1}: size {len(workers)}; by rank, workers {numbers}")

    # What the agents and their workers say. The workers' end is in _comm/elastic_client.py.

    def _send(self, worker: Worker, kind: str, detail: Any) -> None:
        if (connection := self._connections.get(worker.number)) is not None:
            self._reply_to(self.ranks[worker.number], connection)(kind, detail)

    def _on_agent(self, agent: Agent) -> None:
        if not (workers := self._workers_of(agent.spawner)):  # Too late.
            return agent.channel.send("quit")
        super()._on_agent(agent)
        for worker in workers:
            self._spawn_worker(agent, worker)

    def _on_agent_end(self, agent: Agent) -> None:
        super()._on_agent_end(agent)
        for worker in () if self._is_ending else self._workers_of(agent.spawner):
            self._drop(worker, "has lost its agent")

    def _on_spawner_exit(self, name: str, status: int) -> None:
        failure = partial(self._failure_of, name, name, status)
        for worker in () if self._is_ending else self._workers_of(name):
            if worker.number not in self.ranks:
                self._drop(
                    worker,
                    f"did not start: its ssh or agent {how_it_ended(status)}",
                    failure,
                )

    def _on_line(self, rank: Rank, connection: int, is_own: bool, line: bytes) -> None:
        worker = self._roster.workers.get(rank.number)
        kind, detail = json.loads(line) if line.endswith(b"]\n") else ("heartbeat", None)
        if kind == "join":  # A program that the worker starts must not take its place.
            self._connections.setdefault(rank.number, connection)
            self._on_init(rank)
        if worker is None or self._is_ending or connection != self._connections.get(rank.number):
            super()._on_line(rank, connection, is_own, line)
        elif not line.endswith(b"\n"):
            worker.hung_up, worker.silence = True, None
            self._rendezvous.note_exit(worker.number)
        else:
            self._on_heartbeat(worker)
            self._on_news(worker, kind, detail, self._reply_to(rank, connection))

    def _on_heartbeat(self, worker: Worker) -> None:
        if (timeout := self._limits.heartbeat_timeout) and not worker.raised:
            if worker.silence is None:
                self._send(worker, "heartbeat", timeout / _BEATS_PER_TIMEOUT)
            worker.silence = 0

    def _on_news(self, worker: Worker, kind: str, detail: Any, reply: Reply) -> None:
        if kind == "join":
            worker.waiting = True
            self._rendezvous.note_exit(worker.number)
            if detail:
                self._troubles.append((worker, detail))
        elif kind == "allgather":
            self._rendezvous.arrive(worker.number, self._expected, detail["payload"], reply)
        elif kind == "has state":
            worker.has_state = True
        elif kind == "training":
            worker.training = bool(detail)
        elif kind == "failure":
            worker.raised = True
        elif kind == "end the job":
            self._on_fault(JobFailed(f"{worker} gave up: {detail}"))

    def _on_exit(self, rank: Rank) -> None:
        if (worker := self._roster.workers.get(rank.number)) is None or self._is_ending:
            return
        if rank.status:
            failure = partial(self._failure_of, worker.number, str(worker), rank.status)
            return self._drop(worker, how_it_ended(rank.status), failure)
        if worker.training and not worker.dismissed:
            self._note(f"{worker} exited with status 0 before its function had returned")
        self._returned[worker.number] = rank.result
        self.stop_ranks([rank], signal.SIGTERM, self._plan.grace_seconds)
        self._lose(worker)
