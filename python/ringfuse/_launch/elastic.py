"""Runs an elastic job: starts and drops workers, and forms each group from those that wait.

A group forms only here, and only when all of the last one's members that are alive have left it. So
two groups never train at once, and a worker that was dropped has nothing to come back to.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import secrets
import signal
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from .._line import ADDED, REMOVED
from .agent import in_thread
from .discovery import discover
from .elasticity import HEARTBEAT_VARIABLE, Elasticity
from .hosts import Host
from .meetings import Meetings
from .overseer import JobFailed, Overseer, how_it_ended
from .plan import Plan
from .roster import Roster, Worker
from .starters import starters_for
from .switchboard import Switchboard

_TICK_SECONDS = 0.1
_SECONDS_BETWEEN_DISCOVERIES = 1
_BEATS_PER_TIMEOUT = 8
# So that workers that start together cost one reset.
_SECONDS_FOR_STRAGGLERS = 5
# By default sshd refuses some callers once 10 have yet to log in.
_MOST_LOGINS_AT_ONCE = 8
_MOST_TRIES_TO_CONNECT = 2
_SECONDS_TO_FIRST_REMINDER, _SECONDS_BETWEEN_REMINDERS = 5, 60


class ElasticSupervisor(Overseer):
    def __init__(self, plan: Plan, limits: Elasticity) -> None:
        variables = {
            "HOROVOD_ELASTIC": "1",
            f"HOROVOD_{HEARTBEAT_VARIABLE}": str(limits.heartbeat_timeout),
        }
        super().__init__(dataclasses.replace(plan, variables={**plan.variables, **variables}))
        self._limits = limits
        self._roster = Roster(limits)
        self._secret = secrets.token_hex(32)
        self._boards: dict[str, Switchboard] = {}  # By host.
        self._started: dict[str, Worker] = {}  # By the name of its starter.
        self._results: dict[int, bytes] = {}  # Of the workers that ended well.
        self._failures: dict[int, Callable[[], BaseException]] = {}  # In the order of ending.
        self._groups = 0
        self._meetings = Meetings(self._answer_meeting)
        self._expected: tuple[int, ...] = ()  # At the latest group's meetings.
        self._announced = 0
        self._troubles: list[tuple[Worker, str]] = []  # In connecting the latest group.
        self._failed_tries = 0
        self._seconds_held_back = 0.0
        self._seconds_short = 0.0
        self._seconds_to_reminder: float = _SECONDS_TO_FIRST_REMINDER

    def _watch(self) -> None:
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
                return
            self._fill_slots()
            self._review_group(elapsed)
            self._run_event(_TICK_SECONDS)
            while self._run_event(0):  # Heartbeats are many, and a review takes in every worker.
                pass

    def _is_over(self) -> bool:
        roster = self._roster
        if roster.group:
            return not any(worker.number in roster.workers for worker in roster.group)
        return bool(self._results or self._failures) and not roster.workers

    def _failure(self) -> Callable[[], BaseException] | None:
        if (fault := self._fault) is not None:
            return lambda: fault
        last_group = {worker.number for worker in self._roster.group} or self._failures
        return next((why for number, why in self._failures.items() if number in last_group), None)

    def _outcome(self) -> list[bytes]:
        numbers = [worker.number for worker in self._roster.group] or sorted(self._results)
        return [self._results[number] for number in numbers if number in self._results]

    def _starters_end_unaided(self) -> bool:
        return False  # One may lead to a host that is cut off.

    def _note(self, text: str) -> None:
        self._output.from_starter("", f"ringfuse: {text}\n".encode(errors="replace"))

    def _give_up(self, reason: str) -> None:
        last = next(reversed(self._failures.values()), None)
        cause = last() if last else None
        status = cause.status if isinstance(cause, JobFailed) else 1
        self._on_fault(JobFailed(f"{reason}. The last loss: {cause}" if cause else reason, status))

    # Hosts and workers.

    def _keep_discovering(self, script: str) -> None:
        complaint = ""
        while not self._all_stopped.wait(_SECONDS_BETWEEN_DISCOVERIES):
            try:
                hosts = discover(script, self._limits.slots_per_host)
                self._events.put(partial(self._roster.set_hosts, hosts))
                complaint = ""
            except ValueError as error:
                if complaint != (complaint := str(error)):
                    self._events.put(partial(self._note, f"keeping the hosts: {complaint}"))

    def _is_finishing(self) -> bool:
        return any(w.number in self._results and not w.training for w in self._roster.group)

    def _fill_slots(self) -> None:
        roster = self._roster
        for worker in list(roster.workers.values()):
            if not worker.admitted and not roster.is_wanted(worker):
                self._let_go(worker)
        vacancies = [] if self._is_finishing() else roster.vacancies(time.monotonic())
        if not self._started and len(vacancies) < self._limits.first_size:
            return
        logins = collections.Counter(w.host for w in roster.workers.values() if not w.connected)
        for host, slot in vacancies:
            if logins[host] < _MOST_LOGINS_AT_ONCE:
                logins[host] += 1
                self._start_worker(roster.hire(host, slot))

    def _start_worker(self, worker: Worker) -> None:
        ranks = range(worker.number, worker.number + 1)
        host = Host(worker.host, ranks, self._roster.hosts[worker.host].is_local)
        if worker.host not in self._boards:
            self._boards[worker.host] = Switchboard([host], self._serve, self._secret)
            self._switchboards.append(self._boards[worker.host])
        board, plan = self._boards[worker.host], dataclasses.replace(self._plan, hosts=[host])
        (starter,) = starters_for(plan, board.addresses, board.port, board.secret)
        name = f"{starter.name}, for worker {worker.number},"
        self._output.open_files(worker.number)
        self._started[name] = worker
        self._start(starter._replace(name=name))

    def _check_deadlines(self, elapsed: float) -> None:
        deadline, timeout = self._limits.heartbeat_timeout, self._limits.timeout
        for worker in list(self._roster.workers.values()):
            worker.age += elapsed
            if worker.silence is not None:
                worker.silence += elapsed
                if worker.silence > deadline and worker.raised:
                    self._drop(worker, f"raised, and did not exit within {deadline} s")
                elif worker.silence > deadline:
                    self._drop(
                        worker, f"sent no heartbeat for {deadline} s: it is frozen or cut off"
                    )
            elif not worker.connected and worker.age > self._seconds_to_start:
                self._drop(worker, f"did not start within {self._seconds_to_start:g} s")
            elif worker.is_starting and worker.age > timeout:
                self._drop(worker, f"did not call init within {timeout} s")

    def _let_go(self, worker: Worker) -> None:
        """Ends all its processes, if its host can be reached. Nothing that it says counts again."""
        self._tell(worker.number, "stop", signal.SIGKILL, 0)
        self._agents.pop(worker.number, None)
        self._roster.lose(worker, time.monotonic())
        self._meetings.note_exit(worker.number)

    def _drop(
        self, worker: Worker, what: str, failure: Callable[[], JobFailed] | None = None
    ) -> None:
        self._let_go(worker)
        self._failures[worker.number] = failure or partial(JobFailed, f"{worker} {what}")
        self._note(f"{worker} {what}")
        if worker in self._roster.group:  # The news of it may have no other way to some.
            for member in self._roster.members():
                self._say(member, "broken", f"{worker} {what}")

    # Groups.

    def _review_group(self, elapsed: float) -> None:
        roster = self._roster
        for worker in roster.leavers():
            if worker.waiting:
                self._say(worker, "dismissed", None)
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
                self._say(member, "hosts updated", changes)

    def _end_without_state(self) -> None:
        roster = self._roster
        if self._is_finishing():
            for member in roster.members():
                self._let_go(member)
        elif roster.members() and not any(w.has_state for w in roster.workers.values()):
            self._give_up("no worker that has the job's state is left")

    def _wait_for_workers(self, ready: int, elapsed: float) -> None:
        limits, roster = self._limits, self._roster
        needed = limits.min_size if self._started else limits.first_size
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
        self._meetings, self._troubles = Meetings(self._answer_meeting), []
        self._announced, self._seconds_held_back, self._seconds_short = 0, 0, 0
        for worker, place in self._roster.form_group(workers):
            self._say(worker, "place", [place, self._groups - 1])
        self._expected = tuple(worker.number for worker in self._roster.group)
        if self._groups > 1:
            numbers = ", ".join(map(str, self._expected))
            self._note(f"reset {self._groups - 1}: size {len(workers)}; by rank, workers {numbers}")

    def _answer_meeting(self, number: int, succeeded: bool, answer: bytes) -> None:
        if (worker := self._roster.workers.get(number)) is not None:
            reply = (
                ("met", answer.hex()) if succeeded else ("called off", "a worker left the group")
            )
            self._say(worker, *reply)

    # What the agents and their workers say. The workers' end is in _line.py.

    def _say(self, worker: Worker, kind: str, detail: Any) -> None:
        self._tell(worker.number, "tell", json.dumps([kind, detail]).encode() + b"\n")

    def _serve(self, agent: Connection) -> None:
        number, _ = agent.recv()
        self._events.put(partial(self._on_message, number, "hello", agent))
        try:
            for kind, *details in self._messages_from(agent):
                self._events.put(partial(self._on_message, number, kind, *details))
        finally:
            self._events.put(partial(self._on_message, number, "goodbye"))

    def _on_message(self, number: int, kind: str, *details: Any) -> None:
        if kind == "goodbye":
            self._agents.pop(number, None)
        worker = self._roster.workers.get(number)
        if worker is None:
            if kind == "hello":  # Too late.
                with contextlib.suppress(OSError):
                    details[0].send(("stop",))
        elif kind == "hello":
            self._on_hello(worker, *details)
        elif self._stop is not None:
            return
        elif kind == "said":
            self._on_line(worker, *details)
        elif kind == "exit":
            self._on_exit(worker, *details[1:])
        else:
            self._drop(worker, "has lost its agent")

    def _on_hello(self, worker: Worker, agent: Connection) -> None:
        worker.connected = True
        variables = {"HOROVOD_HOSTNAME": worker.host, "HOROVOD_LOCAL_RANK": str(worker.slot)}
        local_size = min(self._roster.slots_of(worker.host), self._limits.max_size)
        self._give_orders(agent, {worker.number: variables}, max(1, local_size))

    def _on_line(self, worker: Worker, line: bytes) -> None:
        if not line.endswith(b"\n"):
            worker.hung_up, worker.silence = True, None
            return self._meetings.note_exit(worker.number)
        if (timeout := self._limits.heartbeat_timeout) and not worker.raised:
            if worker.silence is None:
                self._say(worker, "pulse", timeout / _BEATS_PER_TIMEOUT)
            worker.silence = 0
        kind, detail = json.loads(line) if line.strip() else ("heartbeat", "")
        if kind == "join":
            worker.waiting = True
            self._meetings.note_exit(worker.number)
            if detail:
                self._troubles.append((worker, detail))
        elif kind == "meet":
            self._meetings.arrive(worker.number, self._expected, bytes.fromhex(detail))
        elif kind == "has state":
            worker.has_state = True
        elif kind == "training":
            worker.training = bool(detail)
        elif kind == "raised":
            worker.raised = True
        elif kind == "end the job":
            self._on_fault(JobFailed(f"{worker} gave up: {detail}"))

    def _on_exit(self, worker: Worker, status: int, result: bytes) -> None:
        if status:
            failure = partial(self._failure_of, worker.number, str(worker), status)
            return self._drop(worker, how_it_ended(status), failure)
        if worker.training and not worker.dismissed:
            self._note(f"{worker} exited with status 0 before its function had returned")
        self._results[worker.number] = result
        self._roster.lose(worker, time.monotonic())
        self._meetings.note_exit(worker.number)

    def _on_starter_exit(self, name: str, status: int) -> None:
        worker = self._started[name]
        if worker.number in self._roster.workers and not worker.connected and self._stop is None:
            failure = partial(self._failure_of, name, name, status)
            self._drop(worker, f"did not start: its starter {how_it_ended(status)}", failure)
