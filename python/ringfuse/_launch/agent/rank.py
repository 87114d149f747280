"""One rank as its agent sees it: its process, its output, and its way to the end."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import IO, Any

from ..._base.procfs import Process, with_descendants
from ..._base.threads import in_thread
from ..channel import Channel
from . import signalling
from .relays import PARTIAL_LINE_SECONDS, RankSocket, pump
from .slots import Slot
from .spawning import start_rank, why_not_started

Children = Mapping[int, list[Process]]


class RankProcess:
    def __init__(self, number: int, launcher: Channel, slot: Slot | None) -> None:
        self.number = number
        self.pid = 0
        self.status: int | None = None
        self.deadline = math.inf  # For SIGKILL, once it has been told to stop.
        self.socket = RankSocket(self._on_line)
        self._launcher, self._slot = launcher, slot
        self._call: IO[bytes] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._relays: list[threading.Thread] = []
        self._scripts: set[int] = set()
        self._signalled: set[int] = set()
        self._was_killed = False

    @property
    def is_stopping(self) -> bool:
        return self.deadline < math.inf

    def start(self, spec: dict[str, Any], forwarded: Mapping[bytes, bytes]) -> None:
        spec["variables"]["RINGFUSE_AGENT"] = self.socket.name
        try:
            if spec.get("call") is not None:
                self._call = tempfile.TemporaryFile()  # noqa: SIM115 - open until the rank has ended
                self._call.write(spec["call"])
                self._call.flush()
            self._process = process = start_rank(spec, forwarded, self._slot, self._call)
        except (OSError, subprocess.SubprocessError) as error:
            program = os.fsdecode(spec["command"][0])
            line = f"cannot run {program}: {why_not_started(program, error)}\n"
            self._send("output", "stderr", os.fsencode(line))
            self.on_exit(127)
        else:
            self.pid = process.pid
            self._send("started")
            streams = {"stdout": process.stdout, "stderr": process.stderr}
            self._relays = [in_thread(self._pump, *item) for item in streams.items()]
        in_thread(self.socket.serve)

    def on_exit(self, status: int) -> None:
        self.status = status
        if self._process is not None:
            self._process.returncode = status
        self._relays.append(in_thread(self._report_exit, status, list(self._relays)))

    def signal(self, roots: list[Process], children: Children, number: int) -> None:
        """For a signal that only warns, which would end a wrapper that has no handler for it."""
        found = signalling.find_recipients(self.pid, roots, children, number)
        signalling.send(found.scripts + found.shells or found.unprepared, number)

    def stop(self, roots: list[Process], children: Children, number: int, seconds: float) -> None:
        is_first, self.deadline = (
            not self.is_stopping,
            min(self.deadline, time.monotonic() + seconds),
        )
        if not is_first:
            return
        found = signalling.find_recipients(self.pid, roots, children, number)
        self._scripts = set(found.scripts)
        self._signalled = {*found.scripts, *found.shells, *found.unprepared}
        self._send("stopping", self.status == 0 or (bool(found.scripts) and found.ends_only_shells))
        # A shell first, or it would go on to its next command as its child ends.
        signalling.send([*found.shells, *found.unprepared, *found.scripts], number)
        # A stopped process takes no signal until then.
        signalling.send((each.pid for each in with_descendants(roots, children)), signal.SIGCONT)

    def advance_stop(self, roots: list[Process], children: Children) -> bool:
        """The script's workers and siblings are ended after it. Returns whether all are gone."""
        left = {each.pid for each in with_descendants(roots, children)}
        if time.monotonic() >= self.deadline:
            self._was_killed |= self.status is None or bool(left & self._scripts)
            signalling.send(left, signal.SIGKILL)
        elif self.status is not None and not left & self._scripts:
            signalling.send(left - self._signalled, signal.SIGTERM)
            self._signalled |= left
        return self.status is not None and not left

    def finish(self) -> None:
        """Once its processes are gone."""
        self.socket.close()
        for relay in self._relays:
            relay.join()
        self._send("gone", self._was_killed)

    def _send(self, kind: str, *details: object) -> None:
        self._launcher.send(kind, self.number, *details)

    def _on_line(self, connection: int, pid: int, line: bytes) -> None:
        self._send("said", connection, pid == self.pid, line)

    def _pump(self, stream: str, pipe: IO[bytes]) -> None:
        with pipe:
            pump(pipe.fileno(), partial(self._send, "output", stream))

    def _report_exit(self, status: int, pumps: list[threading.Thread]) -> None:
        deadline = time.monotonic() + PARTIAL_LINE_SECONDS
        for each in pumps:  # The rank's children may keep its pipes open.
            each.join(max(0, deadline - time.monotonic()))
        result = b""
        if self._call is not None:
            with self._call as call:
                call.seek(0)
                result = b"" if status else call.read()
        self._send("exit", status, result)
        # mpirun takes the end of a slot whose rank has not finalized MPI as its cue to abort.
        if self._slot is not None and status == 0 and not self.is_stopping:
            self._slot.release()
