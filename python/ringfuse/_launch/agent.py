"""Runs ranks on one host for the launcher, and leaves none of their processes behind.

It is started by its path, and imports only the standard library. It calls the launcher, says its
first rank, and gets its orders. Then it sends ("output", rank, stream, bytes), ("meet", rank,
members, bytes) and ("exit", rank, status, result), and hears ("met", rank, succeeded, bytes) and
("stop", signal, seconds), which it answers with ("stopped",). The loss of the launcher is an order
to stop. An elastic job's one rank keeps a line open: ("said", bytes) and ("tell", bytes).
"""

from __future__ import annotations

import contextlib
import ctypes
import hmac
import math
import os
import queue
import secrets
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import IO, Any

UNDER_MPI = "mpi"
SECRET_ON_STDIN = "secret-on-stdin"
SECONDS_TO_END = 5.0
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
# mpirun follows its SIGTERM with a SIGKILL after a second.
_SECONDS_TO_END_WHEN_SIGNALLED = 0.5
_HANDSHAKE_SECONDS = 10
_PARTIAL_LINE_SECONDS = 0.5
_CHUNK = 1 << 16
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def in_thread(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def authenticate(link: socket.socket, secret: str, *, as_launcher: bool) -> Connection:
    """Each end proves that it has the secret, the caller first. Nothing is unpickled before."""
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 15),
        (socket.TCP_KEEPINTVL, 5),
    ):
        link.setsockopt(socket.IPPROTO_TCP, option, value)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_SECONDS, 0))
    connection = Connection(os.dup(link.fileno()))
    steps = (deliver_challenge, answer_challenge)
    try:
        for step in steps if as_launcher else reversed(steps):
            step(connection, secret.encode())
    except (AuthenticationError, AssertionError, EOFError, OSError) as error:
        connection.close()
        raise ConnectionError("the other end does not have the job's secret") from error
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
    return connection


def call_launcher(addresses: list[str], port: int, secret: str) -> Connection:
    failures = []
    for address in addresses:
        try:
            with socket.create_connection((address, port), _HANDSHAKE_SECONDS) as link:
                return authenticate(link, secret, as_launcher=False)
        except OSError as error:
            failures.append(f"{address}:{port} ({error})")
    sys.exit(f"{socket.gethostname()} cannot reach the launcher at {', '.join(failures)}")


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _cores_of(process: int) -> int:
    """Whole cores, not hardware threads, and no more than a container's quota."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(process)})
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def _threads_for_each(local_size: int, under_mpi: bool) -> int:
    # mpirun may have bound this agent to its rank's share already.
    of_host = _cores_of(os.getppid() if under_mpi else 0)
    return max(1, min(_cores_of(0), of_host // local_size))


def status_of(process: int) -> list[str]:
    """Its state, its parent, and so on. Empty if it has gone."""
    return _read(f"/proc/{process}/stat").rpartition(")")[2].split()


def _signal_descendants(number: int) -> None:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := status_of(int(name)):
            children.setdefault(int(fields[1]), []).append(int(name))
    family = children.pop(os.getpid(), [])
    for process in family:
        family += children.pop(process, [])
        with contextlib.suppress(OSError):
            os.kill(process, number)


def _start_companion(command: list[str], under_mpi: bool) -> None:
    """It gets the host's cores, and must itself wait for the signals that end it."""
    prctl, cores = ctypes.CDLL(None).prctl, os.sched_getaffinity(os.getppid() if under_mpi else 0)

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2))
        os.sched_setaffinity(0, cores)
        prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)

    subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=prepare)


class _Agent:
    def __init__(self, launcher: Connection, secret: str) -> None:
        self._launcher = launcher
        self._secret = secret
        self._sending = threading.Lock()
        self._stops: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()
        self._running: dict[int, tuple[int, subprocess.Popen[bytes], IO[bytes] | None]] = {}
        self._pumps: dict[int, list[threading.Thread]] = {}
        self._waiting_to_meet: dict[int, socket.socket] = {}
        self._line: socket.socket | None = None
        self._all_succeeded = True
        self._told_to_stop = False

    def run(self, orders: dict[str, Any], under_mpi: bool) -> None:
        for number in ENDING_SIGNALS:
            signal.signal(number, self._on_signal)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # mpirun passes these to the whole group.
            signal.signal(number, lambda *_: None)
        os.environb.update(orders["environment"])
        os.environ["RINGFUSE_SECRET"] = self._secret
        if not os.environ.get("OMP_NUM_THREADS"):
            local = os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] if under_mpi else orders["local_size"]
            os.environ["OMP_NUM_THREADS"] = str(_threads_for_each(int(local), under_mpi))
        with contextlib.suppress(OSError):  # Like Horovod's, a job may start where it has none.
            os.chdir(orders["directory"])
        door = None if under_mpi else self._open_door()
        for rank, variables in orders["ranks"].items():
            self._start(rank, variables, orders)
        if orders["companion"]:
            _start_companion(orders["companion"], under_mpi)

        # Only now, since the children ran Python code between fork and exec.
        for rank, process, _ in self._running.values():
            streams = {"stdout": process.stdout, "stderr": process.stderr}
            self._pumps[rank] = [in_thread(self._pump, rank, *item) for item in streams.items()]
        if door is not None:
            in_thread(self._serve_meetings, door)
        obeying = in_thread(self._obey)
        reaper = in_thread(self._reap)

        stop, seconds = self._stops.get()
        _signal_descendants(stop)
        _signal_descendants(signal.SIGCONT)  # A stopped process takes no signal until then.
        reaper.join(seconds)
        while reaper.is_alive():
            _signal_descendants(signal.SIGKILL)
            reaper.join(0.1)
        for pump in (pump for pumps in self._pumps.values() for pump in pumps):
            pump.join()
        if self._told_to_stop:  # This exit would have mpirun cut the other ranks' time short.
            self._send("stopped")
            obeying.join()

    def _on_signal(self, *_: object) -> None:
        self._stops.put((signal.SIGTERM, _SECONDS_TO_END_WHEN_SIGNALLED))

    def _send(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # `_obey` hears of a lost launcher.
            self._launcher.send(message)

    def _start(self, rank: int, variables: dict[str, str], orders: dict[str, Any]) -> None:
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans stay this process's descendants.
        call = None
        if orders["call"] is not None:
            call = tempfile.TemporaryFile()  # noqa: SIM115 - open until the rank has ended
            call.write(orders["call"])
            call.flush()
            variables = {**variables, "RINGFUSE_CALL": str(call.fileno())}
        try:
            process = subprocess.Popen(
                orders["command"],
                env={**os.environ, **variables},
                stdin=None if rank == 0 else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[call.fileno()] if call else [],
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        except OSError as error:
            why = b"cannot run %s: %s\n" % (orders["command"][0], str(error.strerror).encode())
            self._send("output", rank, "stderr", why)
            self._send("exit", rank, 127, b"")
            self._all_succeeded = False
        else:
            self._running[process.pid] = rank, process, call

    def _pump(self, rank: int, stream: str, pipe: IO[bytes]) -> None:
        """Sends whole lines, so that ranks do not mix theirs, unless one is slow to end."""
        pending = b""
        while True:
            idle = pending and not select.select([pipe], [], [], _PARTIAL_LINE_SECONDS)[0]
            chunk = b"" if idle else os.read(pipe.fileno(), _CHUNK)
            pending += chunk
            whole = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            cut = whole if chunk and len(pending) - whole < 16 * _CHUNK else len(pending)
            if cut:
                self._send("output", rank, stream, pending[:cut])
                pending = pending[cut:]
            if not chunk and not idle:
                return

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, raw_status = os.wait()
                if pid in self._running:
                    self._report_exit(pid, os.waitstatus_to_exitcode(raw_status))

    def _report_exit(self, pid: int, status: int) -> None:
        rank, process, call = self._running.pop(pid)
        process.returncode = status
        for pump in self._pumps[rank]:
            pump.join(_PARTIAL_LINE_SECONDS)  # The rank's children may keep its pipes open.
        if call:
            call.seek(0)
        self._send("exit", rank, status, call.read() if call and status == 0 else b"")
        self._all_succeeded &= status == 0
        # After a failure the launcher says when: mpirun would take this exit as its cue to kill.
        if self._all_succeeded and not self._running:
            self._stops.put((signal.SIGTERM, SECONDS_TO_END))

    def _obey(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while (message := self._launcher.recv())[0] != "stop":
                with contextlib.suppress(KeyError, OSError):
                    (self._answer_meeting if message[0] == "met" else self._tell)(*message[1:])
            self._told_to_stop = True
            self._stops.put(message[1:])
            while True:
                self._launcher.recv()
        self._stops.put((signal.SIGTERM, SECONDS_TO_END))

    def _answer_meeting(self, rank: int, succeeded: bool, answer: bytes) -> None:
        with self._waiting_to_meet.pop(rank) as link:
            link.sendall(struct.pack("=II", succeeded, len(answer)) + answer)

    def _tell(self, text: bytes) -> None:
        if self._line is not None:
            self._line.sendall(text)

    def _open_door(self) -> socket.socket:
        os.environ["RINGFUSE_AGENT"] = name = f"ringfuse-{secrets.token_hex(16)}"
        door = socket.socket(socket.AF_UNIX)
        door.bind(f"\0{name}")
        door.listen(socket.SOMAXCONN)
        return door

    def _serve_meetings(self, door: socket.socket) -> None:
        while True:
            in_thread(self._relay_request, door.accept()[0])

    def _relay_request(self, link: socket.socket) -> None:
        """The other end is in csrc/transport/agent_rendezvous.cpp, or in _line.py."""
        link.settimeout(_HANDSHAKE_SECONDS)
        with link, link.makefile("rb") as request, contextlib.suppress(OSError, struct.error):
            if hmac.compare_digest(request.read(len(self._secret)), self._secret.encode()):
                rank, count, length = struct.unpack("=iII", request.read(12))
                if count == 0:
                    return self._relay_line(link, request)
                members = struct.unpack(f"={count}i", request.read(4 * count))
                self._waiting_to_meet[rank] = link.dup()
                self._send("meet", rank, members, request.read(length))

    def _relay_line(self, link: socket.socket, lines: IO[bytes]) -> None:
        if self._line is not None:  # A program that the rank started must not take its place.
            return
        link.settimeout(None)
        self._line = link
        try:
            for line in lines:
                self._send("said", line)
        finally:
            self._send("said", b"")


def main(addresses: str, port: str, first_rank: str, secret_source: str = "") -> None:
    by_ssh = secret_source == SECRET_ON_STDIN
    secret = sys.stdin.readline().strip() if by_ssh else os.environ["RINGFUSE_SECRET"]
    ssh_client = os.environ.get("SSH_CONNECTION", "").split()[:1] if by_ssh else []
    launcher = call_launcher([*addresses.split(","), *ssh_client], int(port), secret)
    under_mpi = first_rank == UNDER_MPI
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"] if under_mpi else first_rank)
    launcher.send((rank, socket.gethostname()))
    if (reply := launcher.recv())[0] == "start":
        _Agent(launcher, secret).run(reply[1], under_mpi)


if __name__ == "__main__":
    main(*sys.argv[1:])
