"""Runs a plan to its end, and says whose fault a failure was."""

from __future__ import annotations

import contextlib
import os
import queue
import re
import select
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from .agent import SECONDS_TO_END, in_thread
from .meetings import Meetings
from .output import Listener, Output
from .plan import Plan
from .starters import Starter, starters_for
from .switchboard import Switchboard

# How a rank's error names the peer that caused it.
BLAME = re.compile(r"has been shut down: rank (\d+) ")
_SECONDS_FOR_THEBLAMED = 10.0
_SECONDS_BETWEEN_LOOKS = 0.2


class JobFailed(RuntimeError):
    """Its message ends with the failed rank's own error."""

    def __init__(self, message: str, status: int = 1, by_a_rank: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.by_a_rank = by_a_rank  # Otherwise by ssh, mpirun or a lost host.


class Terminated(BaseException):
    """For a signal handler to raise: the ranks get that signal, and those seconds to end."""

    def __init__(self, number: int, seconds: float = SECONDS_TO_END) -> None:
        self.number = number
        self.seconds = seconds


def launch(plan: Plan) -> list[bytes]:
    """Returns each rank's result, if the plan is a call. No process is left, whatever happens."""
    return Supervisor(plan).run()


def _relay_terminal(process: subprocess.Popen[bytes]) -> None:
    """Passes on what is typed. In the background a read would stop the launcher, so it waits."""
    assert process.stdin is not None
    with contextlib.suppress(OSError), process.stdin:
        while process.returncode is None:
            if not select.select([0], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
                continue
            if _in_background():
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            elif typed := os.read(0, select.PIPE_BUF):
                process.stdin.write(typed)
            else:
                return


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:  # The terminal does not control this process.
        return False


class Supervisor:
    """Its state changes only on the calling thread: the others send it events to run."""

    def __init__(self, plan: Plan, listener: Listener | None = None) -> None:
        self._plan = plan
        self._listener = listener
        self._seconds_to_start = plan.seconds_to_start()
        self._output = Output(plan, listener)
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._meetings = Meetings(lambda rank, *reply: self._tell(rank, "met", rank, *reply))
        self._starters: dict[str, subprocess.Popen[bytes]] = {}
        self._agents: dict[int, Connection] = {}  # By rank, while connected.
        self._hosts: dict[int, str] = {}
        self._statuses: dict[int, int] = {}  # In the order of ending.
        self._results: dict[int, bytes] = {}
        self._fault: BaseException | None = None  # One that is no rank's.
        self._stop: Terminated | None = None
        self._all_stopped = threading.Event()
        self._switchboard = Switchboard(plan.hosts, self._serve)

    def run(self) -> list[bytes]:
        stop = Terminated(signal.SIGTERM)
        try:
            self._watch()
            failure = self._failure()
        except (KeyboardInterrupt, Terminated) as interruption:
            stop = (
                interruption if isinstance(interruption, Terminated) else Terminated(signal.SIGINT)
            )
            raise
        finally:
            self._end(stop)
        if failure is not None:
            raise failure()
        return [self._results[rank] for rank in range(self._plan.size)]

    def terminate(self, seconds: float = SECONDS_TO_END) -> None:
        """From any thread: has `run` end the ranks, and raise `Terminated`."""

        def interrupt() -> None:
            if self._stop is None:
                raise Terminated(signal.SIGTERM, seconds)

        self._events.put(interrupt)

    def _watch(self) -> None:
        board = self._switchboard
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
        self._until(lambda: self._culprit()[1] or not self._agents, _SECONDS_FOR_THEBLAMED)

    def _until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        start = time.monotonic()
        while not condition():
            left = None if seconds is None else max(0, start + seconds - time.monotonic())
            try:
                event = self._events.get(timeout=left)
            except queue.Empty:
                return False
            event()
        return True

    def _troubled(self) -> bool:
        return self._fault is not None or any(self._statuses.values())

    def _culprit(self) -> tuple[int | None, bool]:
        """The failed rank at the root of the trouble, and whether that is final."""
        rank = next((rank for rank, status in self._statuses.items() if status), None)
        if rank is None:
            return None, True
        seen = {rank}
        while blamed := BLAME.findall(self._output.last_words(rank)):
            peer = int(blamed[-1])
            if peer in seen or not self._statuses.get(peer):
                return rank, peer in self._statuses or peer not in self._agents
            seen.add(rank := peer)
        return rank, True

    def _failure(self) -> Callable[[], BaseException] | None:
        """Settled before the other ranks are stopped, but worded once all output is in."""
        rank, fault = self._culprit()[0], self._fault
        if rank is not None:
            return partial(
                self._failure_of, rank, f"rank {rank} on {self._hosts[rank]}", self._statuses[rank]
            )
        return None if fault is None else lambda: fault

    def _failure_of(self, source: int | str, name: str, status: int) -> JobFailed:
        # Programs that call Horovod's launcher look for these two phrases.
        what = (
            "mpirun failed"
            if self._plan.use_mpi
            else "Horovod detected that one or more processes exited"
        )
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        words = self._output.last_words(source)
        ending = f". The end of its error output:\n{words}" if words else ", with no error output"
        return JobFailed(
            f"{what}: {name} {how}{ending}",
            128 - status if status < 0 else status or 1,
            by_a_rank=isinstance(source, int),
        )

    def _end(self, stop: Terminated) -> None:
        self._stop = stop
        self._switchboard.stop_listening()
        try:
            for rank in {agent: rank for rank, agent in self._agents.items()}.values():
                self._tell(rank, "stop", stop.number, stop.seconds)
            self._until(lambda: not self._agents, stop.seconds + SECONDS_TO_END)
            self._all_stopped.set()
            if len(self._hosts) == self._plan.size:
                self._until(lambda: not self._starters, SECONDS_TO_END)
        finally:
            self._all_stopped.set()
            self._switchboard.close()
            for process in self._starters.values():
                process.terminate()
            self._until(lambda: not self._starters, SECONDS_TO_END)
            for process in self._starters.values():
                process.kill()
        self._output.finish()

    def _start(self, starter: Starter) -> None:
        if self._plan.verbose:
            self._output.from_starter("", os.fsencode(shlex.join(starter.command) + "\n"))
        # A function's caller keeps its standard input.
        reads_stdin = starter.reads_stdin and self._plan.call is None
        # mpirun reads a terminal only from its foreground, which a new session never is.
        relayed = reads_stdin and self._plan.use_mpi and os.isatty(0)
        process = self._starters[starter.name] = subprocess.Popen(
            starter.command,
            env=starter.environment,
            bufsize=0,
            stdin=None if reads_stdin and not relayed else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C comes only to the launcher, which passes it on.
        )
        if relayed:
            in_thread(_relay_terminal, process)
        elif process.stdin is not None:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(starter.secret_line)
        in_thread(self._follow, starter.name, process)

    def _follow(self, name: str, process: subprocess.Popen[bytes]) -> None:
        def relay() -> None:
            assert process.stdout is not None
            with process.stdout, contextlib.suppress(OSError):
                for text in iter(partial(process.stdout.read, 1 << 16), b""):
                    # mpirun has much to say about ranks that it did not expect to be stopped.
                    if self._stop is None or self._plan.verbose:
                        self._output.from_starter(name, text)

        relaying = in_thread(relay)
        status = process.wait()
        relaying.join(1)  # A shared ssh connection may keep the pipe open.
        self._events.put(partial(self._on_starter_exit, name, status))

    def _on_starter_exit(self, name: str, status: int) -> None:
        del self._starters[name]
        too_soon = not self._starters and len(self._hosts) < self._plan.size
        if status or too_soon:
            self._on_fault(self._failure_of(name, name, status))

    def _serve(self, agent: Connection) -> None:
        first_rank, host = agent.recv()
        orders = self._orders_from(first_rank)
        self._events.put(partial(self._on_hello, agent, host, orders))
        try:
            while True:
                kind, *details = agent.recv()
                if kind == "stopped":
                    break
                if kind == "output":
                    self._print(*details)
                else:
                    handler = self._meetings.arrive if kind == "meet" else self._on_exit
                    self._events.put(partial(handler, *details))
        finally:
            self._events.put(partial(self._on_goodbye, host, list(orders["ranks"])))
        self._all_stopped.wait()  # The agent stays for as long as the connection does.

    def _orders_from(self, first_rank: int) -> dict[str, Any]:
        plan = self._plan
        ranks: dict[int, dict[str, str]] = {first_rank: {}}
        if not plan.use_mpi:
            host = next(host for host in plan.hosts if first_rank in host.ranks)
            ranks = {rank: plan.variables_of(rank) for rank in host.ranks}
        return {
            "ranks": ranks,
            "command": [os.fsencode(argument) for argument in plan.command],
            "environment": plan.forwarded_environment(),
            "directory": os.getcwdb(),
            "call": plan.call,
        }

    def _print(self, rank: int, stream: str, text: bytes) -> None:
        # On the agent's thread, so that a slow reader slows the ranks and fills no queue.
        try:
            self._output.from_rank(rank, stream, text)
        except OSError as error:
            self._events.put(partial(self._on_fault, error))

    def _on_hello(self, agent: Connection, host: str, orders: dict[str, Any]) -> None:
        ranks = list(orders["ranks"])
        orders["companion"] = () if host in self._hosts.values() else self._plan.companion
        self._agents.update(dict.fromkeys(ranks, agent))
        self._hosts.update(dict.fromkeys(ranks, host))
        self._tell(ranks[0], "start", orders)
        if self._stop is not None:
            self._tell(ranks[0], "stop", self._stop.number, self._stop.seconds)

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

    def _on_fault(self, fault: BaseException) -> None:
        self._fault = self._fault or fault

    def _tell(self, rank: int, *message: Any) -> None:
        with contextlib.suppress(KeyError, OSError):  # Its goodbye is on the way.
            self._agents[rank].send(message)
