"""Makes a communicator: from the launcher, some of its ranks, an MPI communicator or a store."""

from __future__ import annotations

import functools
import numbers
import os
import time
from collections.abc import Callable
from typing import Any

from .._core import Communicator, RingfuseError, claim_rank, has_torch_launcher
from .observers import on_init
from .process_sets import _is_mpi_communicator
from .stacks import offer_stacks
from .store_rendezvous import Store, join_through_store

_STORE_VARIABLES = "RANK", "MASTER_ADDR", "MASTER_PORT"


def join(comm: Any = None) -> Communicator:
    """Joins the job that `init(comm)` means."""
    if _is_mpi_communicator(comm):
        if not comm or comm.Is_inter():
            raise ValueError("comm must be an intracommunicator that includes this rank")
        return Communicator(mpi_communicator=comm.py2f())
    ranks = _ranks_in(comm)
    return _join_through_torch(ranks) if has_torch_launcher() else Communicator(ranks)


def watched(make: Callable[[], Communicator]) -> Communicator:
    """Makes a communicator that `ringfuse inspect` and the observers can see into."""
    began, communicator = time.monotonic(), make()
    offer_stacks(communicator)
    for observer in on_init:
        observer(communicator, began)
    return communicator


def _ranks_in(comm: Any) -> list[int]:
    if comm is None:
        return []
    if not isinstance(comm, (list, tuple, range)) or not all(
        isinstance(rank, numbers.Integral) and 0 <= int(rank) < 2**31 for rank in comm
    ):
        raise ValueError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}")
    return [int(rank) for rank in comm]


def _join_through_torch(ranks: list[int]) -> Communicator:
    claim_rank()
    store, rank, size = _torch_store()
    members = ranks or list(range(size))
    if rank not in members or len(set(members) & set(range(size))) < len(members):
        raise ValueError(
            f"comm must list rank {rank}, which is this one, and only ranks from 0 to {size - 1}, "
            f"each once; it is {ranks}"
        )
    return join_through_store(store, members.index(rank), len(members), f"ringfuse/{members[0]}")


# Cached, since rank 0 may be the store's server, which must outlive the other ranks' use of it.
@functools.cache
def _torch_store() -> tuple[Store, int, int]:
    """The store that torchrun's variables name. Kubeflow's PyTorchJob sets those too."""
    size, rank = os.environ.get("WORLD_SIZE", ""), os.environ.get("RANK", "")
    why = f"WORLD_SIZE is {size!r}, so this process is one rank of a job"
    way_out = "To run it alone, unset WORLD_SIZE"
    if missing := [name for name in _STORE_VARIABLES if not os.environ.get(name)]:
        raise ValueError(f"{why}, but joining that needs {' and '.join(missing)} too. {way_out}")
    if not (rank.strip().isdecimal() and size.strip().isdecimal() and int(rank) < int(size)):
        raise ValueError(
            f"RANK must be a number below WORLD_SIZE, but they are {rank!r} and {size!r}"
        )
    try:
        from torch.distributed.rendezvous import rendezvous
    except ImportError as error:
        raise RingfuseError(
            f"{why} whose ranks meet in PyTorch's store, but {error}. Install torch, or start the "
            f"job with `ringfuse run` or mpirun. {way_out}"
        ) from None
    store, _, _ = next(rendezvous("env://"))
    return store, int(rank), int(size)
