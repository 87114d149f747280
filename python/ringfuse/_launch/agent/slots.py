"""Lets a host's one agent run the ranks that mpirun places there.

mpirun starts a slot for each rank. The slot hands its environment, its cores and its input to the
agent, and stays until it is released. The rank is then the agent's child, so what mpirun does to
its own children on a failure or a signal does not cut the rank's grace period short.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from ..._base.procfs import is_same_user, listen_locally
from ..channel import Channel
from ..grace import ENDING_SIGNALS, WARNING_SIGNALS

NO_CONTACT = "-"  # The agents are running already.
_SECONDS_TO_FIND_THE_AGENT = 30

RunAgent = Callable[[str, socket.socket], None]


class Slot(NamedTuple):
    link: socket.socket
    rank: int
    environment: dict[bytes, bytes]
    cores: set[int]
    stdin: int
    pmi: int | None  # Hydra's socket, at which MPI starts.

    @classmethod
    def receive(cls, link: socket.socket) -> Slot:
        stdin, *pmi = descriptors = socket.recv_fds(link, 1, 2)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        rank, environment, cores = next(Channel(link).messages())
        return cls(link, rank, environment, cores, stdin, pmi[0] if pmi else None)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self.link.send(b"0")


def hold_slot(contact: str, name: str, run_agent: RunAgent) -> None:
    """With a `contact`, the first slot on a host starts the agent."""
    for number in (*ENDING_SIGNALS, *WARNING_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    is_open_mpi = "OMPI_COMM_WORLD_RANK" in os.environ
    rank = int(os.environ["OMPI_COMM_WORLD_RANK" if is_open_mpi else "PMI_RANK"])
    pmi = [] if is_open_mpi or "PMI_FD" not in os.environ else [int(os.environ["PMI_FD"])]
    if sys.stdin is None or (rank > 0 and not is_open_mpi):  # Hydra's is closed, or never ends.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    name = f"{name}-{rank if contact == NO_CONTACT else socket.gethostname()}"
    if contact != NO_CONTACT:
        _start_agent_if_first(contact, name, run_agent)
    link, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + _SECONDS_TO_FIND_THE_AGENT
    while link.connect_ex(f"\0{name}"):
        if time.monotonic() > deadline:
            sys.exit(f"rank {rank} was placed on {socket.gethostname()}, where its agent is not")
        time.sleep(0.005)
    if not is_same_user(link):
        sys.exit(f"another user's process on {socket.gethostname()} has taken the agent's socket")
    with contextlib.suppress(OSError):
        socket.send_fds(link, [b"0"], [0, *pmi])
        Channel(link).send(rank, dict(os.environb), os.sched_getaffinity(0))
        if link.recv(1):
            os._exit(0)
    sys.exit(1)


def _start_agent_if_first(contact: str, name: str, run_agent: RunAgent) -> None:
    try:
        listener = listen_locally(name)
    except OSError:
        return
    cores = os.sched_getaffinity(os.getppid())  # mpirun may have bound this slot to its share.
    if os.fork() == 0:
        os.setsid()
        os.sched_setaffinity(0, cores)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        run_agent(contact, listener)
    listener.close()
