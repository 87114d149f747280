"""Finds the ranks of a new group: through torch's store, the launcher, or the default group."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.rendezvous import _rendezvous_handlers

from ..._base.environment import LAUNCHERS_VARIABLES, TORCHRUNS_VARIABLES
from ..._comm.bootstrap import watched
from ..._comm.store_rendezvous import join_through_store
from ..._core import Communicator
from .group import Group

_RANKS_GIVEN = {"rank", "world_size", "RANK", "WORLD_SIZE"}
_SET_BY_LAUNCHERS = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK", "RINGFUSE_AGENT_RENDEZVOUS"}

# The job that the latest `env://` rendezvous joined, until the default group takes it.
_launched: Communicator | None = None
_exported: set[str] = set()  # The variables that `export_ranks` set.


def create_group(options: Any, backend_options: object) -> Group:
    global _launched
    rank, size = options.group_rank, options.group_size
    members = list(options.global_ranks_in_group)  # Empty for the default group.
    launched, _launched = _launched, None
    world = dist.group.WORLD
    if isinstance(world, Group) and members == sorted(members):
        return Group(world.communicator.subset(members), members, options.group_id)
    if launched and not members and (launched.rank(), launched.size()) == (rank, size):
        communicator = launched
    else:
        communicator = watched(lambda: join_through_store(options.store, rank, size))
    return Group(communicator, list(range(size)), options.group_id)


def export_ranks() -> None:
    """Sets the variables that `torchrun` would, where they are not set, from the launcher's."""
    for variables in LAUNCHERS_VARIABLES:
        for name, source in zip(TORCHRUNS_VARIABLES, variables):
            if name not in os.environ and all(each in os.environ for each in variables):
                os.environ[name] = os.environ[source]
                _exported.add(name)


def let_launchers_give_ranks() -> None:
    """Extends `env://` to `mpirun` and `ringfuse run`, where it would fail for want of RANK."""
    from_variables = _rendezvous_handlers["env"]

    def rendezvous(url: str, **options: Any) -> Iterator[tuple[Store, int, int]]:
        global _launched
        _launched = None
        given = {*parse_qs(urlparse(url).query), *(os.environ.keys() - _exported)}
        if given & _RANKS_GIVEN or not given & _SET_BY_LAUNCHERS:
            yield from from_variables(url, **options)
            return
        _launched = watched(Communicator)
        rank, size = _launched.rank(), _launched.size()
        if "MASTER_ADDR" in os.environ:
            yield from from_variables(f"env://?rank={rank}&world_size={size}", **options)
        else:
            yield _absent_store(), rank, size

    # `register_rendezvous_handler` refuses to replace one.
    _rendezvous_handlers["env"] = rendezvous


class _AbsentStore(Store):
    """torch wants a store. Ringfuse needs none, so it opens no port for one unless asked to."""

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            "this needs torch.distributed's store: set MASTER_ADDR and MASTER_PORT on every rank"
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse  # type: ignore[assignment]


# Cached, since torch does not keep a store's Python half alive.
@functools.cache
def _absent_store() -> Store:
    return _AbsentStore()
