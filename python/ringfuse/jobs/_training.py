"""Runs the processes that a strategy asks for, and finds the one to blame for a failure."""

from __future__ import annotations

import contextlib
import dataclasses
import marshal
import queue
import shlex
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._launch.agent import SECONDS_TO_END, in_thread
from .._launch.overseer import JobFailed, Terminated
from .._launch.supervisor import BLAME, Supervisor
from . import _enter, _rank
from ._crew import Crew
from ._errors import PlatformFault
from ._link import PROCESS_VARIABLE
from ._log import Log
from ._strategies import Launch, Process

_SECONDS_AFTER_AN_EXCEPTION = 2.0
_LONGEST_MESSAGE = 700  # So that a failure's reason, of 1024 characters, has room for the rest.


@dataclasses.dataclass
class _Member:
    """One process, and how it fared."""

    host: str
    tag: str
    command: list[str]
    status: int | None = None
    exception: str = ""
    meant_status: int = 0  # Of an exit that may have hung, and then been ended by a signal.
    last_words: str = ""

    def failure_text(self) -> str:
        """In the layout of SageMaker's toolkit."""
        status = 1 if self.exception else self.meant_status or self.status or 1
        code = 128 - status if status < 0 else status
        message = self.exception[:_LONGEST_MESSAGE] or self.last_words[-_LONGEST_MESSAGE:]
        lines = ["ExecuteUserScriptError:", f"ExitCode {code}", f'ErrorMessage "{message}"']
        if code == 128 + signal.SIGKILL:
            lines.append('ExtraInfo "It was killed, perhaps because the host ran out of memory"')
        return "\n".join([*lines, f'Process "{self.tag}"', f'Command "{shlex.join(self.command)}"'])


class _Group:
    """The processes of one launch."""

    def __init__(
        self, members: list[_Member], log: Log, on_failure: Callable[[_Member], None]
    ) -> None:
        self.members = members
        self._log = log
        self._on_failure = on_failure

    def on_output(self, rank: int, stream: str, text: bytes) -> None:
        self._log.add((self, rank), f"[{self.members[rank].tag}]<{stream}>:", text)

    def on_exit(self, rank: int, status: int, last_words: str) -> None:
        member = self.members[rank]
        member.status, member.last_words = status, last_words
        if status:
            self._on_failure(member)


def _as_rank(command: list[str], python: str) -> list[str]:
    program, *words = command
    is_script = program == python and words and (words[0] == "-m" or words[0].endswith(".py"))
    return [python, _rank.__file__, *words] if is_script else command


class ScriptFailure(NamedTuple):
    host: str
    text: str


class Training:
    """Its state changes only in `run`: other threads send it events."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._groups: dict[str, _Group] = {}
        self._running: dict[str, Supervisor] = {}
        self._failed: list[_Member] = []  # In the order of failing.
        self._fault: Exception | None = None
        self._deadline: float | None = None  # For ending whatever still runs.
        self._over = False  # From here on, no failure counts.

    def stop(self, grace_seconds: float) -> None:
        self._events.put(partial(self._on_stop, grace_seconds))

    def on_trouble(self, kind: str, *details: str) -> None:
        if kind == "raised":
            self._events.put(partial(self._on_exception, *details))
        elif kind == "exiting":
            self._events.put(partial(self._on_exiting, *details))
        else:
            fault = ValueError(*details) if kind == "broken" else PlatformFault("lost a host")
            self._events.put(partial(self._on_fault, fault))

    def run(
        self, crew: Crew, launch: Launch, bystanders: Sequence[Process]
    ) -> ScriptFailure | None:
        """`bystanders` are on the hosts that take no part in the strategy."""
        hosts = crew.on_each(lambda _, steward: steward.start())
        leader = launch.processes[0].host
        shared = {"MASTER_ADDR": leader.address, "MASTER_PORT": str(leader.ports[-1])}
        roles = {
            "server": launch.servers,
            "process": launch.processes,
            "follower": launch.followers,
            "bystander": bystanders,
        }
        try:
            for role, processes in roles.items():
                if processes:
                    options = launch.mpi_options if role == "process" else None
                    self._start(crew, role, processes, hosts, shared, options)
        except Exception as error:
            self._on_fault(error)
        while self._running:
            left = None if self._deadline is None else max(0, self._deadline - time.monotonic())
            try:
                self._events.get(timeout=left)()
            except queue.Empty:
                self._end_all()
        self._log.flush()
        if self._fault is not None:
            raise self._fault
        # A rank that fails because a peer has left says so.
        causes = [m for m in self._failed if not BLAME.search(m.exception or m.last_words)]
        culprit = next(iter(causes + self._failed), None)
        return ScriptFailure(culprit.host, culprit.failure_text()) if culprit else None

    def _start(
        self,
        crew: Crew,
        role: str,
        processes: Sequence[Process],
        hosts: Mapping[str, Any],
        shared: dict[str, str],
        mpi_options: Sequence[str] | None,
    ) -> None:
        processes = sorted(processes, key=lambda process: process.host.name)
        names = [process.host.name for process in processes]
        is_mpi = mpi_options is not None
        members, orders = [], []
        for rank, (name, process) in enumerate(zip(names, processes)):
            command = [str(word) for word in process.command or hosts[name][0]]
            variables = {str(key): str(value) for key, value in process.environment.items()}
            variables[PROCESS_VARIABLE] = f"{role} {rank}"
            words = _as_rank(command, process.host.python) if is_mpi else command
            orders.append((name, crew[name].relocate(words), crew[name].relocate(variables)))
            tag = f"{name},{role}" if role == "server" else name
            if is_mpi or names.count(name) > 1:
                tag = f"1,mpirank:{rank},{name}" if is_mpi else f"{tag},rank:{rank}"
            members.append(_Member(name, tag, command))
        views = {
            name: (holder, folder, crew[name].relocate(shared | variables))
            for name, (_, holder, folder, variables) in hosts.items()
            if name in names
        }
        plan = crew.plan_for(names, [sys.executable, "-IS", _enter.__file__], mpi_options)
        plan = dataclasses.replace(plan, call=marshal.dumps((views, orders, is_mpi)))
        group = _Group(members, self._log, lambda m: self._events.put(partial(self._on_failure, m)))
        self._groups[role], self._running[role] = group, Supervisor(plan, group)
        in_thread(self._supervise, role, self._running[role])

    def _supervise(self, role: str, launch: Supervisor) -> None:
        try:
            with contextlib.suppress(Terminated):
                launch.run()
        except Exception as error:
            if not getattr(error, "by_a_rank", False):
                fault = PlatformFault(str(error)) if isinstance(error, JobFailed) else error
                self._events.put(partial(self._on_fault, fault))
        self._events.put(partial(self._on_end, role))

    def _member(self, process: str) -> _Member:
        role, rank = process.split()
        return self._groups[role].members[int(rank)]

    def _on_exception(self, process: str, text: str) -> None:
        self._member(process).exception = text
        self._on_failure(self._member(process))

    def _on_exiting(self, process: str, status: str) -> None:
        self._member(process).meant_status = int(status)
        self._on_failure(self._member(process))

    def _on_failure(self, member: _Member) -> None:
        if not self._over:
            self._failed.append(member)
            if not BLAME.search(member.exception or member.last_words):
                self._deadline = self._deadline or time.monotonic() + _SECONDS_AFTER_AN_EXCEPTION

    def _on_fault(self, fault: Exception) -> None:
        if not self._over and not self._failed:
            self._fault = fault
        self._end_all()

    def _on_stop(self, grace_seconds: float) -> None:
        if not self._over:
            self._over = True
            self._deadline = None
            # The servers stay, so that a script can still save what they hold.
            for role in self._running.keys() - {"server"}:
                self._running[role].terminate(grace_seconds)

    def _on_end(self, role: str) -> None:
        del self._running[role]
        if self._failed:
            self._end_all()
        elif not self._running.keys() & {"process", "bystander"}:
            if "server" in self._running:
                self._running["server"].terminate()
            self._over = True
            self._deadline = self._deadline or time.monotonic() + SECONDS_TO_END

    def _end_all(self) -> None:
        self._over, self._deadline = True, None
        for launch in self._running.values():
            launch.terminate()
