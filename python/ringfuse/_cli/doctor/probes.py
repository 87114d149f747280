"""What the doctor runs on each host of a cluster."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import statistics
import time

import numpy as np

from ..._comm import world
from ..._comm.collectives import barrier
from ..._comm.messages import recv_, send
from ..._core import __version__
from ..._launch.addresses import address_towards, external_addresses
from ..._launch.interfaces import Network
from ..._launch.mpi.finding import find_mpirun

_PINGS = 21
_FIRST_BYTES, _MOST_BYTES = 1 << 18, 1 << 26
_SECONDS_A_SAMPLE = 0.1
_SAMPLES = 3


def describe(neighbour: str) -> tuple[dict[str, str], Network]:
    versions = {"ringfuse": __version__, "Python": platform.python_version()}
    for package in ("numpy", "torch", "tensorflow", "keras"):
        versions[package] = "none"
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    mpirun = find_mpirun()
    versions["MPI"] = "none" if mpirun is None else f"{mpirun.maker} {mpirun.version}"
    return versions, (external_addresses(), address_towards(neighbour) or "")


def measure() -> dict[int, tuple[float, float]]:
    """For each neighbour in the ring: the bytes a second to it, and the seconds of a round trip."""
    for prefix in ("RINGFUSE", "HOROVOD"):
        os.environ.pop(f"{prefix}_TIMELINE", None)  # It would overwrite the user's.
    world.init()
    rank, size, links = world.rank(), world.size(), {}
    pairs = [(first, (first + 1) % size) for first in range(size if size > 2 else 1)]
    # Pairs that have no host in common measure at the same time.
    for turn in pairs[: size - 1 : 2], pairs[1::2], pairs[size - 1 :] if size % 2 else []:
        for direction in 1, -1:
            barrier()
            for sender, receiver in (pair[::direction] for pair in turn):
                if rank == sender:
                    links[receiver] = _probe(receiver)
                elif rank == receiver:
                    _answer(sender)
    barrier()
    return links


def _probe(peer: int) -> tuple[float, float]:
    data = np.ones(_MOST_BYTES, np.uint8)

    def seconds_for(count: int) -> float:
        start = time.perf_counter()
        send(np.array([count]), peer)
        if count:
            send(data[:count], peer)
        recv_(np.empty(1, np.uint8), peer)
        return time.perf_counter() - start

    delay, count = statistics.median(seconds_for(0) for _ in range(_PINGS)), _FIRST_BYTES
    while count < _MOST_BYTES and seconds_for(count) < _SECONDS_A_SAMPLE + 10 * delay:
        count *= 2
    rate = count / min(seconds_for(count) for _ in range(_SAMPLES))
    send(np.array([-1]), peer)
    return rate, delay


def _answer(peer: int) -> None:
    data, header = np.ones(_MOST_BYTES, np.uint8), np.zeros(1, int)
    while (count := recv_(header, peer)[0]) >= 0:
        if count:
            recv_(data[:count], peer)
        send(data[:1], peer)
