"""A barrier in which rank 0 names the ranks that are late. Its errors keep Gloo's key words."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor

from ..._core import RingfuseError
from .work import Work

Start = Callable[[Tensor, int], Work]


def monitored_barrier(
    rank: int, size: int, send: Start, recv: Start, timeout: timedelta, wait_all_ranks: bool
) -> None:
    if rank > 0:
        return _check_in(rank, send, recv)
    limit = f"{timeout // timedelta(milliseconds=1)} ms"
    deadline = time.monotonic() + timeout.total_seconds()
    arrivals = {peer: recv(torch.empty(0, device="cpu"), peer) for peer in range(1, size)}
    late = [peer for peer, work in arrivals.items() if not _arrives(work, deadline)]
    verdict = torch.tensor(late[0] if late else 0, device="cpu")
    for peer in arrivals:
        _arrives(send(verdict, peer), deadline)
    if late and not timeout:
        raise RingfuseError(f"Rank 0 timed out in monitoredBarrier after {limit}")
    if late:
        who = f"Ranks {', '.join(map(str, late))}" if wait_all_ranks else f"Rank {late[0]}"
        raise RingfuseError(f"{who} failed to pass monitoredBarrier in {limit}")


def _arrives(work: Work, deadline: float) -> bool:
    try:
        return work.completes_by(deadline) and work.wait()
    except RingfuseError:
        return False


def _check_in(rank: int, send: Start, recv: Start) -> None:
    first_late = torch.tensor(0, device="cpu")
    try:
        for work in recv(first_late, 0), send(torch.empty(0, device="cpu"), 0):
            work.wait()
        if late := first_late.item():
            raise RingfuseError(f"rank {late} was late")
    except RingfuseError as error:
        raise RingfuseError(
            f"Rank {rank} successfully reached monitoredBarrier, but received errors while waiting "
            f"for send/recv from rank 0: {error}"
        ) from None
