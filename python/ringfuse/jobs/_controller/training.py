"""Runs the processes that a strategy asks for, and says which one failed, and how."""

from __future__ import annotations

import shlex
import signal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._job_store.errors import PlatformFault
from ..._launch.calls import ChannelLost
from ..._launch.grace import SECONDS_TO_END
from ..._launch.launcher import JobFailed
from ..._launch.mpi.finding import choose_mpi, has_open_mpi
from ..._launch.plan import RENDEZVOUS, Plan
from ..._launch.ranks import Rank
from .._strategies import Launch, Process
from .log import Log
from .pool import HostPool
from .snapshots import Snapshots

_LONGEST_MESSAGE = 700  # So that a failure's reason, of 1024 characters, has room for the rest.


class _Member(NamedTuple):
    role: str
    host: str
    tag: str
    command: list[str]


class ScriptFailure(NamedTuple):
    host: str
    text: str


class Training:
    def __init__(self, pool: HostPool, snapshots: Snapshots | None, log: Log) -> None:
        self._pool, self._snapshots, self._log = pool, snapshots, log
        self._members: list[_Member] = []  # By the number of its rank in the pool.
        self._is_stopping = False

    def stop(self) -> None:
        """From any thread."""
        self._is_stopping = True
        self._pool.wake()

    def run(
        self, launch: Launch, bystanders: Sequence[Process], shared: Mapping[str, str]
    ) -> ScriptFailure | None:
        """Leaves no process. `bystanders` are on the hosts that take no part in the strategy."""
        pool, culprit = self._pool, None
        fault: BaseException | None = None
        try:
            self._start("process", launch.processes, shared, launch.mpi_options)
            others = {"server": launch.servers, "follower": launch.followers}
            for role, processes in {**others, "bystander": bystanders}.items():
                self._start(role, processes, shared, None)
            pool.until(lambda: self._is_over() or pool.is_troubled())
            if self._is_stopping or pool.preempted:
                self._end_on_request()
                if not self._is_stopping:
                    fault = PlatformFault(f"the host {pool.preempted} was told to end by a signal")
            elif self._is_over():
                self._end_helpers()
            else:
                self._freeze()
                culprit = pool.await_culprit()
                fault = pool.fault
        except ChannelLost:
            self._freeze()
            pool.until(lambda: pool.loss)
        except BaseException:
            self._freeze()
            raise
        finally:
            pool.stop_and_wait(list(pool.ranks.values()), signal.SIGTERM, SECONDS_TO_END)
            self._log.flush()
        if pool.loss:
            raise PlatformFault(pool.loss)
        if fault is not None and culprit is None:
            raise PlatformFault(str(fault)) if isinstance(fault, JobFailed) else fault
        return None if culprit is None else self._describe(culprit)

    def _is_over(self) -> bool:
        main = self._ranks_of("process", "bystander")
        has_succeeded = all(rank.status == 0 for rank in main) and not self._pool.is_troubled()
        return has_succeeded or self._is_stopping or bool(self._pool.preempted)

    def _ranks_of(self, *roles: str) -> list[Rank]:
        ranks = self._pool.ranks
        return [rank for number, rank in ranks.items() if self._members[number].role in roles]

    def _freeze(self) -> None:
        if self._snapshots is not None:
            self._snapshots.freeze()

    def _end_on_request(self) -> None:
        """The servers stay, so that a script can still save what they hold."""
        if self._snapshots is not None:
            self._snapshots.before_stop(has_succeeded=False)
        ranks = self._ranks_of("process", "bystander", "follower")
        self._pool.stop_and_wait(ranks, signal.SIGTERM, self._pool.grace_seconds)

    def _end_helpers(self) -> None:
        if self._snapshots is not None:
            self._snapshots.before_stop(has_succeeded=True)
        self._pool.stop_ranks(self._ranks_of("server"), signal.SIGTERM, SECONDS_TO_END)
        followers = self._ranks_of("follower")
        self._pool.until(lambda: not any(rank.is_running for rank in followers), SECONDS_TO_END)

    def _start(
        self,
        role: str,
        processes: Sequence[Process],
        shared: Mapping[str, str],
        mpi_options: Sequence[str] | None,
    ) -> None:
        if not processes:
            return
        processes = sorted(processes, key=lambda process: process.host.name)
        names = [process.host.name for process in processes]
        are_ranks = mpi_options is not None
        uses_mpi = are_ranks and choose_mpi(None)
        if mpi_options and not (uses_mpi and has_open_mpi()):
            self._log.say(f"Open MPI is not in use, so {shlex.join(mpi_options)} is left out")
            mpi_options = ()
        layout = Plan([], self._pool.place(names), uses_mpi, mpi_arguments=mpi_options or ())
        first, specs = len(self._members), list[dict[str, Any]]()
        for rank, (name, process) in enumerate(zip(names, processes)):
            variables = {**shared, **layout.split_mpi_arguments()[1]}
            if are_ranks and not uses_mpi:
                variables |= {**layout.variables_of(rank), **RENDEZVOUS}
            own = {str(key): str(value) for key, value in process.environment.items()}
            words = None if process.command is None else list(map(str, process.command))
            command, spec = self._pool[name].spec(words, variables, own, are_ranks)
            machine = next(host for host in layout.hosts if rank in host.ranks)
            specs.append({**spec, "local_size": len(machine.ranks)})
            tag = f"{name},{role}" if role == "server" else name
            if are_ranks or names.count(name) > 1:
                tag = f"1,mpirank:{rank},{name}" if are_ranks else f"{tag},rank:{rank}"
            self._members.append(_Member(role, name, tag, command))
            self._pool.tags[first + rank] = tag
        if uses_mpi:
            self._pool.spawn_under_mpi(names, specs, mpi_options or ())
        else:
            for number, (name, spec) in enumerate(zip(names, specs), first):
                self._pool.spawn(name, number, spec)

    def _describe(self, rank: Rank) -> ScriptFailure:
        """In the layout of SageMaker's toolkit."""
        member = self._members[rank.number]
        status = 1 if rank.exception else rank.meant_status or rank.status or 1
        code = 128 - status if status < 0 else status
        message = (
            rank.exception[:_LONGEST_MESSAGE] or self._pool.last_words(rank)[-_LONGEST_MESSAGE:]
        )
        lines = ["ExecuteUserScriptError:", f"ExitCode {code}", f'ErrorMessage "{message}"']
        if code == 128 + signal.SIGKILL:
            lines.append('ExtraInfo "It was killed, perhaps because the host ran out of memory"')
        lines += [f'Process "{member.tag}"', f'Command "{shlex.join(member.command)}"']
        return ScriptFailure(member.host, "\n".join(lines))
