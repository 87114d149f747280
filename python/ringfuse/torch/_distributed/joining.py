"""Finds the ranks of a new group: through torch's store, the launcher, or the default group."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from typing import Any
from urllib.parse import parse_qsl, urlparse

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as TorchBackend
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import _rendezvous_handlers

from ..._base.environment import (
    COMPRESSION_VARIABLE,
    LAUNCHERS_MASTER,
    LAUNCHERS_VARIABLES,
    TORCHRUNS_VARIABLES,
    launched_rank_and_size,
)
from ..._comm.bootstrap import watched
from ..._comm.operations import BLOCKING, allgather
from ..._comm.process_sets import PrivateSet
from ..._core import Communicator, RingfuseError, claim_rank, has_torch_launcher
from .calls import Calls, Members
from .group import TAKES_BACKENDS, Backend, Group, OwnGroup, join_members, whole
from .stores import absent_store, launchers_store

Meeting = tuple[Store, int, int]  # With the rank and the size.

_PATIENCE_SECONDS = 60.0
_RANKS_GIVEN = {"rank", "world_size", "RANK", "WORLD_SIZE"}
_SET_BY_LAUNCHERS = {
    *("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    "RINGFUSE_AGENT_RENDEZVOUS",
}

# Whether the latest `env://` rendezvous was of the launcher's ranks, until the default group has
# heard; and their job, if it had to be joined to learn the rank.
_is_launchers_job = False
_launched: Communicator | None = None
_exported: set[str] = set()  # The variables that `export_ranks` set.
# The back end of the default group, by that group's name.
_worlds: weakref.WeakValueDictionary[str, Calls] = weakref.WeakValueDictionary()
# For `calls_among`, by the group of another back end.
_companions: weakref.WeakKeyDictionary[dist.ProcessGroup, Calls] = weakref.WeakKeyDictionary()


def can_replace_gloo() -> bool:
    if not TAKES_BACKENDS and (launched_rank_and_size() or (0,))[0] == 0:
        _say(f"Gloo stays Gloo: RINGFUSE_REPLACE needs torch 2.16, and this is {torch.__version__}")
    return bool(TAKES_BACKENDS)


@functools.cache
def _say(line: str) -> None:
    sys.stderr.write(f"ringfuse: {line}\n")


def create_group(name: str, options: Any, backend_options: object) -> Calls | OwnGroup:
    rank, size = options.group_rank, options.group_size
    ranks = list(options.global_ranks_in_group)  # Empty for the default group.
    if ranks:
        c10d = dist.distributed_c10d
        world = _worlds.get(c10d._world.pg_names[c10d._get_default_group()])
        parent = world.members if world is not None and world.is_running else None
        members = join_members(parent, ranks, options.store, rank)
    else:
        everyone = list(range(size))
        members = _join_launchers_job(rank, size) or join_members(
            None, everyone, options.store, rank
        )
    if name == "gloo" and (ranks or range(size))[rank] == 0:
        _say("serving the groups that ask for Gloo, since RINGFUSE_REPLACE is set")
    group = _backend(members, name, options) if TAKES_BACKENDS else Group(members, name, options)
    if not ranks:
        _worlds[options.group_id] = group
    # torch tells a factory nothing of the group's other back ends, but its own frame has the name.
    if isinstance(group, Group) or sys._getframe(1).f_locals.get("backend") != name:
        return group
    own = OwnGroup(group, options.process_group.get_group_store())
    own.bound_device_id = options.process_group.bound_device_id
    return own


def calls_among(group: dist.ProcessGroup, device: torch.device) -> Calls:
    """The group's back end if that is ours. Otherwise its ranks join a second one at first use."""
    if isinstance(backend := group._get_backend(device), Calls):
        return backend
    if device.type != "cpu":  # Two communicators of NCCL that overlap can deadlock.
        raise NotImplementedError(
            "to compress gradients on a GPU, use the back end 'ringfuse' with fp16 or bf16"
        )
    if group not in _companions:
        store = PrefixStore("companion", dist.distributed_c10d._world.pg_map[group][1])
        line = (
            f"rank {dist.get_rank()} is waiting for its group's other ranks to compress their "
            f"gradients too. All need the same {COMPRESSION_VARIABLE}, or compression_hook"
        )
        (reminder := threading.Timer(_PATIENCE_SECONDS, _say, [line])).start()
        try:
            members = join_members(None, list(range(group.size())), store, group.rank())
        finally:
            reminder.cancel()
        _companions[group] = Calls(members, "ringfuse", dist.default_pg_timeout)
    return _companions[group]


def _backend(members: Members, name: str, given: Any) -> Backend:
    options = TorchBackend.Options(name, timeout=given.timeout)
    options.global_ranks_in_group, options.group_name = given.global_ranks_in_group, given.group_id
    return Backend(members, options)


def _join_launchers_job(rank: int, size: int) -> Members | None:
    """None on all ranks if the script numbers them otherwise than the launcher does."""
    global _is_launchers_job, _launched
    is_launchers_job, communicator = _is_launchers_job, _launched
    _is_launchers_job, _launched = False, None
    if not is_launchers_job:
        return None
    communicator = communicator or watched(Communicator)
    said = allgather(np.array([rank]), BLOCKING, None, PrivateSet(communicator))
    if said.tolist() == list(range(size)):
        return whole(communicator)
    communicator.shutdown()
    return None


def export_ranks() -> None:
    """Sets the variables that `torchrun` would, where they are not set, from the launcher's."""
    for variables in LAUNCHERS_VARIABLES:
        for name, source in zip(TORCHRUNS_VARIABLES, variables):
            if name not in os.environ and all(each in os.environ for each in variables):
                os.environ[name] = os.environ[source]
                _exported.add(name)


def _is_launchers_rank() -> bool:
    """Not if torchrun is the inner launcher, or this is a child of a rank that has joined."""
    if not os.environ.keys() & _SET_BY_LAUNCHERS or has_torch_launcher():
        return False
    try:
        claim_rank()
    except RingfuseError:
        return False
    return True


def _under_ringfuse_run(given: dict[str, str]) -> Meeting | None:
    """It has set torchrun's variables, which a script may have changed."""
    global _is_launchers_job
    place = launched_rank_and_size() or (0, 0)
    rank = int(given.get("rank", os.environ.get("RANK", place[0])))
    size = int(given.get("world_size", os.environ.get("WORLD_SIZE", place[1])))
    master = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    has_own_master = os.environ[LAUNCHERS_MASTER] != master
    is_own_job = size != place[1] or (has_own_master and "rank" in given)
    _is_launchers_job = not is_own_job and _is_launchers_rank()
    return (launchers_store(), rank, size) if _is_launchers_job and not has_own_master else None


def let_launchers_give_ranks() -> None:
    """Makes `env://` use the ranks of `mpirun` and `ringfuse run`, and open no port for a store."""
    from_variables = _rendezvous_handlers["env"]

    def meet(url: str, options: dict[str, Any]) -> Meeting:
        global _is_launchers_job, _launched
        _is_launchers_job, _launched = False, None
        given = dict(parse_qsl(urlparse(url).query))
        if LAUNCHERS_MASTER in os.environ:
            return _under_ringfuse_run(given) or next(from_variables(url, **options))
        if _RANKS_GIVEN & {*given, *os.environ.keys() - _exported} or not _is_launchers_rank():
            return next(from_variables(url, **options))
        _is_launchers_job, _launched = True, watched(Communicator)
        rank, size = _launched.rank(), _launched.size()
        if "MASTER_ADDR" not in os.environ:
            return absent_store(), rank, size
        return next(from_variables(f"env://?rank={rank}&world_size={size}", **options))

    # `register_rendezvous_handler` refuses to replace one.
    _rendezvous_handlers["env"] = lambda url, **options: iter([meet(url, options)])
