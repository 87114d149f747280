"""Starts an agent on each host and ranks on the agents, hears from them, and leaves none behind."""

from __future__ import annotations

import json
import queue
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from . import interfaces, slurm
from .calls import Calls
from .channel import Channel
from .grace import SECONDS_TO_END
from .hosts import Host
from .mpi import open_mpi
from .mpi.finding import has_open_mpi
from .output import Listener, Output
from .plan import Plan
from .rank_client import encode
from .ranks import Agent, Rank, find_culprit
from .rendezvous import Rendezvous, Reply
from .server import AgentServer
from .spawn_commands import SpawnCommand, agent_command
from .spawned_process import SpawnedProcess
from .store import KeyValueStores

_SECONDS_FOR_THE_BLAMED = 10.0
_SECONDS_FOR_AN_EXIT = 2.0
_SECONDS_FOR_THE_OTHERS = 0.5


class JobFailed(RuntimeError):
    """Its message ends with the failed rank's own error."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class Terminated(BaseException):
    """The job was ended by a signal, which the ranks got too."""

    def __init__(self, number: int) -> None:
        self.number = number


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class Launcher:
    """Its state changes only on the thread that waits: the others send it events to run."""

    def __init__(self, plan: Plan, listener: Listener | None = None) -> None:
        self._plan = plan
        self._seconds_to_start = plan.seconds_to_start()
        self._output = Output(plan, listener)
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._server = AgentServer(self._serve)
        self._secret = secrets.token_hex(32)
        self._rendezvous = Rendezvous()
        self._stores = KeyValueStores()
        self._spawners: dict[str, SpawnedProcess] = {}
        self._agents: list[Agent] = []  # While connected.
        self.ranks: dict[int, Rank] = {}
        self._failed: list[Rank] = []  # In the order of failing.
        self._fault: BaseException | None = None  # One that is no rank's.
        self._is_ending = False

    def forward(self, number: int) -> None:
        """From any thread, or a signal's handler: the ranks' scripts get that signal."""
        self._events.put(partial(self._broadcast, "signal", number))

    # The event loop.

    def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        start = time.monotonic()
        while not condition():
            left = None if seconds is None else max(0, start + seconds - time.monotonic())
            if not self._run_event(left):
                return False
        return True

    def _until_despite_output(self, condition: Callable[[], object], seconds: float) -> None:
        """A slow reader of the output holds up all that the agents say, and must not lose any."""
        while not self.until(condition, seconds) and self._output.is_writing():
            pass

    def _run_event(self, seconds: float | None) -> bool:
        """Returns False if none came in time."""
        try:
            event = self._events.get(timeout=seconds)
        except queue.Empty:
            return False
        event()
        return True

    # Spawners and agents.

    def _start_agent(self, name: str, host: Host, among: Sequence[Host], has_stdin: bool) -> None:
        spawner = agent_command(self._plan, host, self._server.contact_for(among))
        self._start(name, spawner._replace(reads_stdin=has_stdin and host.is_local))

    def _start(self, name: str, spawner: SpawnCommand) -> None:
        def on_line(line: bytes) -> None:
            if spawner.guard is not None and spawner.guard.take_announcement(line):
                return
            # mpirun has much to say about ranks that it did not expect to be stopped.
            is_wanted = not self._is_ending or self._plan.verbose
            if not self._server.take_announcement(name, line) and is_wanted:
                self._output.from_spawner(name, line)

        def on_exit(status: int) -> None:
            del self._spawners[name]
            self._on_spawner_exit(name, status)

        if self._plan.verbose:
            self._output.from_spawner("", spawner.as_line())
        self._spawners[name] = SpawnedProcess(
            spawner, on_line, lambda status: self._events.put(partial(on_exit, status))
        )

    def _on_spawner_exit(self, name: str, status: int) -> None:
        if status:
            self._on_fault(self._failure_of(name, name, status))

    def _serve(self, channel: Channel, spawner: str) -> None:
        """On a thread for each agent."""
        messages = channel.messages()
        if (hello := next(messages, None)) is None:
            return
        agent = Agent(channel, spawner, *hello)
        agent.calls = calls = self._calls_for(agent)
        self._events.put(partial(self._on_agent, agent))
        try:
            for kind, *details in messages:
                if kind == "output":  # Here, so that a slow reader slows the ranks.
                    self._on_output(agent, *details)
                elif calls is None or not calls.receive(kind, *details):
                    self._events.put(partial(self._on_message, agent, kind, *details))
        finally:
            self._events.put(partial(self._on_agent_end, agent))
            if calls is not None:
                calls.on_loss()

    def _calls_for(self, agent: Agent) -> Calls | None:
        return None

    def _on_agent(self, agent: Agent) -> None:
        self._agents.append(agent)
        if self._is_ending:
            return agent.channel.send("quit")
        agent.channel.send("setup", self._plan.setup(agent.is_local))

    def _choose_interfaces(self, with_mpi: bool) -> None:
        """Once all agents have called. The hosts of a training job may share a machine."""
        networks = {agent.hostname: agent.network for agent in self._agents if agent.network}
        if len(networks) < 2 or self._plan.interfaces:
            return
        chosen = dict(zip(networks, interfaces.connecting_interfaces(list(networks.values()))))
        if not any(interfaces.has_others(networks[host], names) for host, names in chosen.items()):
            return
        with_open_mpi = with_mpi and has_open_mpi() and not open_mpi.has_interfaces(self._plan)
        for agent in self._agents:
            if names := chosen.get(agent.hostname):
                agent.defaults = interfaces.variables_for(names, with_open_mpi)

    def _after(self, seconds: float, event: Callable[[], None]) -> None:
        timer = threading.Timer(seconds, self._events.put, [event])
        timer.daemon = True
        timer.start()

    def _on_agent_end(self, agent: Agent) -> None:
        agent.is_connected = False
        if agent in self._agents:
            self._agents.remove(agent)

    def _on_output(self, agent: Agent, rank: int | None, stream: str, text: bytes) -> None:
        try:
            if rank is None:
                self._output.from_spawner(agent.spawner, text)
            else:
                self._output.from_rank(rank, stream, text)
        except OSError as error:  # Nobody reads the output any more.
            self._events.put(partial(self._on_fault, error))

    def _broadcast(self, *message: object) -> None:
        for agent in self._agents:
            agent.channel.send(*message)

    def _on_fault(self, fault: BaseException) -> None:
        self._fault = self._fault or fault

    # Ranks.

    def _spawn(self, agent: Agent, number: int, spec: Mapping[str, Any]) -> None:
        """`agent/spawning.py` describes `spec`."""
        self.ranks[number] = Rank(number, agent)
        unset = [*spec.get("unset", ()), *(slurm.OF_A_STEP if agent.network else ())]
        agent.channel.send("spawn", number, {**spec, "unset": unset, "defaults": agent.defaults})
        if self._is_ending:
            self.stop_ranks([self.ranks[number]], signal.SIGTERM, SECONDS_TO_END)

    def _on_message(self, agent: Agent, kind: str, number: int, *details: Any) -> None:
        if kind == "signalled":
            self._on_signalled(agent)
        elif kind == "slot":
            self._on_slot(agent, number)
        elif kind == "slot lost":
            self._on_slot_lost(number)
        elif (rank := self.ranks.get(number)) is None or rank.agent is not agent:
            return
        elif kind == "started":
            rank.has_started = True
        elif kind == "said":
            self._on_line(rank, *details)
        elif kind == "exit":
            rank.status, rank.result = details
            self._on_exit(rank)
        elif kind == "stopping":
            if not details[0]:
                self._on_cut_short(rank, is_killed=False)
        elif kind == "gone":
            rank.is_gone = True
            if details[0]:
                self._on_cut_short(rank, is_killed=True)

    def _on_cut_short(self, rank: Rank, is_killed: bool) -> None:
        """By a stop's signal that its script has no handler for, or by SIGKILL."""

    def _on_signalled(self, agent: Agent) -> None:
        """It has had a signal of its own, and is passing that on to its ranks."""

    def _on_slot(self, agent: Agent, number: int) -> None:
        """mpirun has made a place for that rank on this agent's host."""

    def _on_slot_lost(self, number: int) -> None:
        # mpirun's own exit has the better message, but it now and then hangs instead.
        fault = JobFailed(f"mpirun failed: it has ended the place of rank {number}")
        self._after(_SECONDS_FOR_AN_EXIT, partial(self._on_fault, fault))

    def _on_line(self, rank: Rank, connection: int, is_own: bool, line: bytes) -> None:
        """`is_own` is false for the rank's descendants. A line with no end is a hang-up."""
        if line.endswith(b"\n") and line.strip():
            kind, detail = json.loads(line)
            self._on_request(rank, is_own, kind, detail, self._reply_to(rank, connection))

    @staticmethod
    def _reply_to(rank: Rank, connection: int) -> Reply:
        send = rank.agent.channel.send
        return lambda kind, detail: send("send", rank.number, connection, encode(kind, detail))

    def _on_request(self, rank: Rank, is_own: bool, kind: str, detail: Any, reply: Reply) -> None:
        if kind == "secret":
            rank.blames_peer = rank.peer_is_silent = False  # It is joining a new job.
            self._on_init(rank)
            reply("secret", self._secret)
        elif kind == "allgather":
            self._rendezvous.arrive(rank.number, tuple(detail["members"]), detail["payload"], reply)
        elif kind == "open store":
            reply("store", self._stores.open(rank.number))
        elif kind == "store":
            reply("store", self._stores.answer(*detail))
        elif kind == "failure":
            # A wrapper decides for itself what its child's exception or exit means.
            if is_own or detail["cause"] not in ("exception", "exit"):
                rank.note_failure(detail)
                self._note_failure(rank)
            reply("noted", None)

    def _on_init(self, rank: Rank) -> None:
        """It has called `init`."""

    def _on_exit(self, rank: Rank) -> None:
        self._rendezvous.note_exit(rank.number)
        self._note_failure(rank)

    def _note_failure(self, rank: Rank) -> None:
        if rank.has_failed and rank not in self._failed:
            self._failed.append(rank)

    def await_culprit(self) -> Rank | None:
        """After a failure, before the other ranks are stopped."""
        ranks = self.ranks.values()
        self.until(lambda: find_culprit(self._failed, ranks)[1], _SECONDS_FOR_THE_BLAMED)
        if (culprit := find_culprit(self._failed, ranks)[0]) is not None:
            self.until(lambda: not culprit.is_running, _SECONDS_FOR_AN_EXIT)
            # The others are about to raise errors that say what they were waiting for.
            self.until(lambda: not any(r.is_running for r in ranks), _SECONDS_FOR_THE_OTHERS)
        return culprit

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
        )

    # The end.

    def stop_ranks(self, ranks: Iterable[Rank], number: int, seconds: float) -> None:
        """A rank gets only the first stop's signal. A later stop can only hasten its SIGKILL."""
        numbers: dict[Agent, list[int]] = {}
        for rank in ranks:
            numbers.setdefault(rank.agent, []).append(rank.number)
        for agent, its in numbers.items():
            agent.channel.send("stop", its, int(number), seconds)

    def stop_and_wait(self, ranks: Sequence[Rank], number: int, seconds: float) -> None:
        self.stop_ranks(ranks, number, seconds)
        self._until_despite_output(
            lambda: all(rank.is_gone or rank.agent not in self._agents for rank in ranks),
            seconds + SECONDS_TO_END,
        )

    def close(self, await_spawners: bool) -> None:
        """Ends the agents, and whatever they still run."""
        self._is_ending = True
        self._server.stop_listening()
        try:
            self._broadcast("quit")
            self._until_despite_output(lambda: not self._agents, 2 * SECONDS_TO_END)
            if await_spawners:  # Open MPI 4.1's mpirun can deadlock after its last rank has gone.
                self.until(lambda: not self._spawners, SECONDS_TO_END)
        finally:
            self._server.disconnect()
            for process in self._spawners.values():
                process.terminate()
            self.until(lambda: not self._spawners, SECONDS_TO_END)
            for process in self._spawners.values():
                process.kill()
        self._output.finish()
