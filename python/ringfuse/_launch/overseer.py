"""Starts a job's agents, hears and prints what they say, and leaves none behind."""

from __future__ import annotations

import abc
import contextlib
import os
import queue
import select
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from .agent import SECONDS_TO_END, in_thread
from .output import Listener, Output
from .plan import Plan
from .starters import Starter
from .switchboard import Switchboard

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


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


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


class Overseer(abc.ABC):
    """Its state changes only on the calling thread: the others send it events to run."""

    def __init__(self, plan: Plan, listener: Listener | None = None) -> None:
        self._plan = plan
        self._seconds_to_start = plan.seconds_to_start()
        self._output = Output(plan, listener)
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._switchboards: list[Switchboard] = []
        self._starters: dict[str, subprocess.Popen[bytes]] = {}
        self._agents: dict[int, Connection] = {}  # By rank, while connected.
        self._fault: BaseException | None = None  # One that is no rank's.
        self._stop: Terminated | None = None
        self._all_stopped = threading.Event()

    @abc.abstractmethod
    def _watch(self) -> None:
        """Starts the ranks, and returns when the job is over."""

    @abc.abstractmethod
    def _failure(self) -> Callable[[], BaseException] | None:
        """Settled before the other ranks are stopped, but worded once all output is in."""

    @abc.abstractmethod
    def _outcome(self) -> list[bytes]: ...

    @abc.abstractmethod
    def _starters_end_unaided(self) -> bool: ...

    @abc.abstractmethod
    def _serve(self, agent: Connection) -> None:
        """On a thread for each agent."""

    @abc.abstractmethod
    def _on_starter_exit(self, name: str, status: int) -> None: ...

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
        return self._outcome()

    def terminate(self, seconds: float = SECONDS_TO_END) -> None:
        """From any thread: has `run` end the ranks, and raise `Terminated`."""

        def interrupt() -> None:
            if self._stop is None:
                raise Terminated(signal.SIGTERM, seconds)

        self._events.put(interrupt)

    def _until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        start = time.monotonic()
        while not condition():
            left = None if seconds is None else max(0, start + seconds - time.monotonic())
            if not self._run_event(left):
                return False
        return True

    def _run_event(self, seconds: float | None) -> bool:
        """Returns False if none came in time."""
        try:
            event = self._events.get(timeout=seconds)
        except queue.Empty:
            return False
        event()
        return True

    def _failure_of(self, source: int | str, name: str, status: int) -> JobFailed:
        # Programs that call Horovod's launcher look for these two phrases.
        what = (
            "mpirun failed"
            if self._plan.use_mpi
            else "Horovod detected that one or more processes exited"
        )
        words = self._output.last_words(source)
        ending = f". The end of its error output:\n{words}" if words else ", with no error output"
        return JobFailed(
            f"{what}: {name} {how_it_ended(status)}{ending}",
            128 - status if status < 0 else status or 1,
            by_a_rank=isinstance(source, int),
        )

    def _end(self, stop: Terminated) -> None:
        self._stop = stop
        for board in self._switchboards:
            board.stop_listening()
        try:
            for rank in {agent: rank for rank, agent in self._agents.items()}.values():
                self._tell(rank, "stop", stop.number, stop.seconds)
            self._until(lambda: not self._agents, stop.seconds + SECONDS_TO_END)
            self._all_stopped.set()
            if self._starters_end_unaided():
                self._until(lambda: not self._starters, SECONDS_TO_END)
        finally:
            self._all_stopped.set()
            for board in self._switchboards:
                board.close()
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
        self._events.put(partial(self._forget_starter, name, status))

    def _forget_starter(self, name: str, status: int) -> None:
        del self._starters[name]
        self._on_starter_exit(name, status)

    def _messages_from(self, agent: Connection) -> Iterator[list[Any]]:
        """All but the output, until the agent has stopped."""
        while (message := agent.recv())[0] != "stopped":
            if message[0] != "output":
                yield list(message)
                continue
            # On the agent's thread, so that a slow reader slows the ranks and fills no queue.
            try:
                self._output.from_rank(*message[1:])
            except OSError as error:
                self._events.put(partial(self._on_fault, error))

    def _give_orders(
        self,
        agent: Connection,
        variables_by_rank: dict[int, dict[str, str]],
        local_size: int,
        companion: Sequence[str] = (),
    ) -> None:
        orders = {
            "ranks": variables_by_rank,
            "local_size": local_size,
            "companion": companion,
            "command": [os.fsencode(argument) for argument in self._plan.command],
            "environment": self._plan.forwarded_environment(),
            "directory": os.getcwdb(),
            "call": self._plan.call,
        }
        first_rank = min(variables_by_rank)
        self._agents.update(dict.fromkeys(variables_by_rank, agent))
        self._tell(first_rank, "start", orders)
        if self._stop is not None:
            self._tell(first_rank, "stop", self._stop.number, self._stop.seconds)

    def _on_fault(self, fault: BaseException) -> None:
        self._fault = self._fault or fault

    def _tell(self, rank: int, *message: Any) -> None:
        with contextlib.suppress(KeyError, OSError):  # Its goodbye is on the way.
            self._agents[rank].send(message)
