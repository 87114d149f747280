"""Joins a job over TCP, through a key-value store such as `torch.distributed`'s."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import time
from typing import Any, Protocol

from .._core import Communicator, RingfuseError
from .local_rendezvous import LocalRendezvous

_LIMIT_SECONDS = 1800
_LONGEST_PAUSE_SECONDS = 0.2


class Store(Protocol):
    """`get` waits for its key, and raises after the store's own time limit."""

    def set(self, key: str, value: Any, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...


def join_through_store(
    store: Store, rank: int, size: int, prefix: str = "ringfuse"
) -> Communicator:
    """A new communicator of the `size` processes that call this. It is not the global one.

    Calls may follow each other under one prefix; calls that overlap in time need their own.
    """
    steps = itertools.count()
    meeting = ""

    def allgather(mine: bytes) -> bytes:
        nonlocal meeting
        if not meeting:
            meeting = _call_roll(store, size, prefix) if rank == 0 else _answer(store, rank, prefix)
        step = f"{meeting}/{next(steps)}"
        store.set(f"{step}/{rank}", mine)
        return b"".join(store.get(f"{step}/{peer}") for peer in range(size))

    # Whoever reaches the store can read it, and the ranks of one host have a private way.
    world = os.environ.get("WORLD_SIZE")
    if world and world == os.environ.get("LOCAL_WORLD_SIZE"):
        with contextlib.closing(LocalRendezvous(rank, size, allgather)) as local:
            return Communicator.rendezvous(rank, size, local.allgather)
    return Communicator.rendezvous(rank, size, allgather)


# A store outlives a job, and may hold the keys of one that died half-way through joining. So rank 0
# makes up a name for this meeting, and a rank believes it only once its own token is on the roll.
def _call_roll(store: Store, size: int, prefix: str) -> str:
    meeting = f"{prefix}/{secrets.token_hex(8)}"
    store.set(f"{prefix}/meeting", meeting)
    tokens = [store.get(f"{meeting}/here/{peer}") for peer in range(1, size)]
    store.set(f"{meeting}/roll", b" ".join(tokens))
    store.add(f"{meeting}/called", 1)
    return meeting


def _answer(store: Store, rank: int, prefix: str) -> str:
    token = secrets.token_hex(8).encode()
    start = time.monotonic()
    while (waited := time.monotonic() - start) < _LIMIT_SECONDS:
        meeting = store.get(f"{prefix}/meeting").decode()
        store.set(f"{meeting}/here/{rank}", token)
        if store.add(f"{meeting}/called", 0) and token in store.get(f"{meeting}/roll").split():
            return meeting
        time.sleep(min(0.001 + waited / 8, _LONGEST_PAUSE_SECONDS))
    raise RingfuseError(f"not all ranks joined the job within {_LIMIT_SECONDS} seconds")
