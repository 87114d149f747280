"""Makes a communicator: from the launcher, some of its ranks, an MPI communicator or a store."""

from __future__ import annotations

import functools
import numbers
import os
from collections.abc import Callable
from typing import Any

from ._core import Communicator
from ._process_sets import _is_mpi_communicator
from ._profiling import profiled
from ._stacks import offer_stacks
from ._store import Store, join_through_store


def join(comm: Any = None) -> Communicator:
    """Joins the job that `init(comm)` means."""
    if _is_mpi_communicator(comm):
        if not comm or comm.Is_inter():
            raise ValueError("comm must be an intracommunicator that includes this rank")
        return Communicator(mpi_communicator=comm.py2f())
    ranks = _ranks_in(comm)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _join_under_torchrun(ranks)
    return Communicator(ranks)


def watched(make: Callable[[], Communicator]) -> Communicator:
    """Makes a communicator that the profiler and `ringfuse inspect` can see into."""
    communicator = profiled(make)
    offer_stacks(communicator)
    return communicator


def _ranks_in(comm: Any) -> list[int]:
    if comm is None:
        return []
    if not isinstance(comm, (list, tuple, range)) or not all(
        isinstance(rank, numbers.Integral) and 0 <= int(rank) < 2**31 for rank in comm
    ):
        raise ValueError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}")
    return [int(rank) for rank in comm]


def _join_under_torchrun(ranks: list[int]) -> Communicator:
    store, rank, size = _torchrun_store()
    members = ranks or list(range(size))
    if rank not in members or len(set(members) & set(range(size))) < len(members):
        raise ValueError(
            f"comm must list rank {rank}, which is this one, and only ranks from 0 to {size - 1}, "
            f"each once; it is {ranks}"
        )
    return join_through_store(store, members.index(rank), len(members), f"ringfuse/{members[0]}")


# Cached, since rank 0 may be the store's server, which must outlive the other ranks' use of it.
@functools.cache
def _torchrun_store() -> tuple[Store, int, int]:
    from torch.distributed.rendezvous import rendezvous

    store, rank, size = next(rendezvous("env://"))
    return store, rank, size
