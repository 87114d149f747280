"""The agent's event loop. It imports only the standard library, unless it serves a training job.

| The launcher says | The agent says |
|---|---|
| `setup`, once | `slot` and `slot lost`, under mpirun |
| `expect slot`, `spawn` | `started`, `output`, and `exit` for the rank's own process |
| `send`: a line for a rank | `said`: a line from it |
| `signal`, `stop` | `stopping`, and `gone` when nothing is left of the rank |
| `quit`, which its loss implies | `signalled`, if it is told to end by a signal |
"""

from __future__ import annotations

import contextlib
import importlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from ..._base import procfs
from ..._base.threads import in_thread
from ..addresses import external_addresses
from ..channel import Channel
from ..grace import ENDING_SIGNALS, SECONDS_TO_END, WARNING_SIGNALS
from . import signalling
from .calling import call_launcher
from .rank import Children, RankProcess
from .relays import PARTIAL_LINE_SECONDS, pump
from .slots import Slot
from .spawning import adopt_orphans, start_sidecar

_SECONDS_BETWEEN_LOOKS = 0.05


class Agent:
    """Its state changes only on the main thread: the others send it events to run."""

    def __init__(self, launcher: Channel) -> None:
        self._launcher = launcher
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._forwarded: dict[bytes, bytes] = {}
        self._grace_seconds = SECONDS_TO_END
        self._ranks: dict[int, RankProcess] = {}  # Until they are gone.
        self._finishing: list[threading.Thread] = []
        self._slots: list[Slot] = []
        self._free_slots: dict[int, Slot] = {}
        self._sidecar: subprocess.Popen[bytes] | None = None
        self._has_children = threading.Event()
        self._is_quitting = False

    def run(self, slot_listener: socket.socket | None) -> None:
        adopt_orphans()
        for number in ENDING_SIGNALS:
            signal.signal(
                number, lambda number, _: self._events.put(partial(self._on_signal, number))
            )
        for number in WARNING_SIGNALS:  # The launcher passes these on.
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        messages = self._launcher.messages()
        kind, *details = next(messages, ("quit",))
        if kind != "setup":
            return
        in_thread(self._listen, messages, self._set_up(**details[0]))
        in_thread(self._reap)
        if slot_listener is not None:
            in_thread(self._take_slots, slot_listener)
        while self._ranks or not self._is_quitting:
            is_stopping = any(rank.is_stopping for rank in self._ranks.values())
            with contextlib.suppress(queue.Empty):
                self._events.get(timeout=_SECONDS_BETWEEN_LOOKS if is_stopping else None)()
            if self._events.empty():
                self._advance_stops()
        _end_descendants(self._has_children)
        for thread in self._finishing:
            thread.join()

    def release_slots(self) -> None:
        for slot in self._slots:
            slot.release()

    def _set_up(
        self,
        environment: dict[bytes, bytes],
        directory: bytes,
        grace_seconds: float,
        sidecar: list[str],
        service: str,
        path: list[str],
    ) -> Any:
        """`service` names a module whose `serve(channel)` gives the calls of a training job."""
        self._forwarded, self._grace_seconds = environment, grace_seconds
        os.environb.update(environment)
        with contextlib.suppress(OSError):  # Like Horovod's, a job may start where it has none.
            os.chdir(directory)
        if sidecar:
            self._sidecar = start_sidecar(sidecar)
        if not service:
            return None
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        return importlib.import_module(service).serve(self._launcher)

    def _listen(self, messages: Iterable[tuple[Any, ...]], calls: Any) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "expect slot": self._expect_slot,
            "spawn": self._spawn,
            "signal": self._signal,
            "stop": self._stop,
            "quit": self._quit,
        }
        for kind, *details in messages:
            if kind == "send":
                if rank := self._ranks.get(details[0]):
                    rank.socket.send(*details[1:])
            elif kind in handlers:
                self._events.put(partial(handlers[kind], *details))
            else:
                calls.receive(kind, *details)
        self._events.put(self._quit)
        if calls is not None:
            calls.on_loss()

    # Slots.

    def _expect_slot(self, name: str, number: int) -> None:
        in_thread(self._take_slots, procfs.listen_locally(f"{name}-{number}"))

    def _take_slots(self, listener: socket.socket) -> None:
        while True:
            link = listener.accept()[0]
            in_thread(self._watch_slot, link) if procfs.is_same_user(link) else link.close()

    def _watch_slot(self, link: socket.socket) -> None:
        self._slots.append(slot := Slot.receive(link))
        self._free_slots[slot.rank] = slot
        self._launcher.send("slot", slot.rank)
        with contextlib.suppress(OSError):
            link.recv(1)
        if (rank := self._ranks.get(slot.rank)) is not None and rank.status is None:
            self._launcher.send("slot lost", slot.rank)

    # Ranks.

    def _spawn(self, number: int, spec: dict[str, Any]) -> None:
        slot = self._free_slots.pop(number) if spec.get("takes_slot") else None
        self._ranks[number] = rank = RankProcess(number, self._launcher, slot)
        rank.start(spec, self._forwarded)
        self._has_children.set()

    def _reap(self) -> None:
        """Not before the first rank, since a training job waits for its own children until then."""
        while self._has_children.wait():
            self._has_children.clear()
            with contextlib.suppress(ChildProcessError):
                while True:
                    self._events.put(partial(self._on_exit, *os.wait()))

    def _on_exit(self, pid: int, wait_status: int) -> None:
        for rank in self._ranks.values():
            if rank.pid == pid and rank.status is None:
                rank.on_exit(os.waitstatus_to_exitcode(wait_status))

    def _roots_of(self, rank: RankProcess, children: Children) -> list[procfs.Process]:
        """Its process and its orphans. Those that left their session count for the last rank."""
        sessions = {each.pid for each in self._ranks.values()}
        is_last = len(self._ranks) == 1
        sidecar = self._sidecar.pid if self._sidecar else None
        return [
            child
            for child in children.get(os.getpid(), [])
            if child.session == rank.pid
            or (is_last and child.session not in sessions and child.pid != sidecar)
        ]

    def _signal(self, number: int) -> None:
        children = procfs.children_by_parent()
        for rank in self._ranks.values():
            roots = [each for each in children.get(os.getpid(), []) if each.pid == rank.pid]
            rank.signal(roots, children, number)

    def _stop(self, numbers: Iterable[int], number: int, seconds: float) -> None:
        children = procfs.children_by_parent()
        for rank in filter(None, map(self._ranks.get, numbers)):
            rank.stop(self._roots_of(rank, children), children, number, seconds)

    def _end(self, number: int) -> None:
        running = [each for each, rank in self._ranks.items() if not rank.is_stopping]
        self._stop(running, number, self._grace_seconds)

    def _on_signal(self, number: int) -> None:
        self._launcher.send("signalled", number)
        self._end(number)

    def _quit(self) -> None:
        self._is_quitting = True
        self._end(signal.SIGTERM)

    def _advance_stops(self) -> None:
        if stopping := [rank for rank in self._ranks.values() if rank.is_stopping]:
            children = procfs.children_by_parent()
            for rank in stopping:
                if rank.advance_stop(self._roots_of(rank, children), children):
                    del self._ranks[rank.number]
                    self._finishing.append(in_thread(rank.finish))


def _end_descendants(reaping: threading.Event) -> None:
    """The sidecar, and whatever a training job was running before its ranks."""
    number, deadline = signal.SIGTERM, time.monotonic() + SECONDS_TO_END
    while left := procfs.with_descendants(
        (children := procfs.children_by_parent()).get(os.getpid(), []), children
    ):
        reaping.set()
        signalling.send((each.pid for each in left), number)
        time.sleep(_SECONDS_BETWEEN_LOOKS / 5)
        number = signal.SIGKILL if time.monotonic() > deadline else signal.SIGCONT


def _send_own_output(launcher: Channel, stream: str, descriptor: int) -> threading.Thread:
    """mpirun would carry it in the clear, and takes a slot for alive while its pipe is open."""
    reading, writing = os.pipe()
    os.dup2(writing, descriptor)
    os.close(writing)
    return in_thread(pump, reading, partial(launcher.send, "output", None, stream))


def main(contact: str, slot_listener: socket.socket | None) -> NoReturn:
    launcher = call_launcher(contact)
    is_remote = launcher.link.family != socket.AF_UNIX
    network = (external_addresses(), launcher.link.getsockname()[0]) if is_remote else None
    launcher.send(socket.gethostname(), network)
    pumps = [_send_own_output(launcher, *each) for each in (("stdout", 1), ("stderr", 2))]
    agent, status = Agent(launcher), 0
    try:
        agent.run(slot_listener)
    except BaseException:
        traceback.print_exc()
        status = 1
    os.closerange(1, 3)
    for each in pumps:
        each.join(PARTIAL_LINE_SECONDS)
    agent.release_slots()
    os._exit(status)
