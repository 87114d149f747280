"""The classes that torch takes a back end written in Python as."""

from __future__ import annotations

import inspect
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as TorchBackend

from ..._comm.bootstrap import watched
from ..._comm.store_rendezvous import Store, join_through_store
from ..._core import Communicator
from .calls import Calls, Members
from .work import Work

DEVICES = ["cpu", "cuda"]
TAKES_BACKENDS = torch.__version__ >= "2.16"
# torch's doubles the time of a small call, and Ringfuse has one of its own.
WANTS_FLIGHT_RECORDER = any(
    map(os.getenv, ["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"])
)


def whole(communicator: Communicator) -> Members:
    return Members(communicator, communicator, list(range(communicator.size())))


def join_members(parent: Members | None, ranks: list[int], store: Store, rank: int) -> Members:
    """`ranks` are the parent's, and `rank` is this one's place among them."""
    job_ranks = [parent.job_ranks[each] for each in ranks] if parent else []
    if parent and job_ranks == sorted(job_ranks):
        return Members(parent.job.subset(job_ranks), parent.job, job_ranks)
    return whole(watched(lambda: join_through_store(store, rank, len(ranks))))


class Backend(Calls, TorchBackend):
    """Serves some devices of one of torch's own process groups."""

    _needs_work = False
    supports_splitting = True

    def __init__(self, members: Members, options: Any) -> None:
        communicator = members.communicator
        TorchBackend.__init__(self, communicator.rank(), communicator.size())
        self._options = options
        Calls.__init__(self, members, options.backend, options._timeout)

    @property
    def options(self) -> Any:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        super().set_timeout(timeout)

    def split(self, store: Store, ranks: list[int], options: Any) -> Backend | None:
        if self._rank not in ranks:
            return None
        global_ranks = self._options.global_ranks_in_group or range(self._size)
        options.global_ranks_in_group = [global_ranks[rank] for rank in ranks]
        return Backend(join_members(self.members, ranks, store, ranks.index(self._rank)), options)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Only a new group's members take part in making it."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The first operation on a GPU connects it."""


class OwnGroup(dist.ProcessGroup):
    """A process group with only our back end. torch's own would give its name as "custom"."""

    def __init__(self, backend: Backend, store: Any) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend, custom = backend, dist.ProcessGroup.BackendType.CUSTOM
        self._set_default_backend(custom)
        for device in DEVICES:
            self._register_backend(torch.device(device), custom, backend)

    def getBackendName(self) -> str:
        # DDP's logger casts a back end that says "gloo" to Gloo's own class.
        return "ringfuse" if (name := self._backend.getBackendName()) == "gloo" else name

    # The way through torch's dispatcher and back takes longer than a small message does.
    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Any:
        send = self._backend.send if _is_ordinary(tensors) else super().send
        return send(tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Any:
        recv = self._backend.recv if _is_ordinary(tensors) else super().recv
        return recv(tensors, srcRank, tag)


def _is_ordinary(tensors: list[Tensor]) -> bool:
    """Whether the dispatcher would do nothing but call the back end."""
    is_plain = type(tensors[0]) is Tensor and tensors[0].is_cpu
    return is_plain and not (WANTS_FLIGHT_RECORDER or torch._C._len_torch_dispatch_stack())


class Group(Calls, dist.ProcessGroup):  # type: ignore[misc]
    """Before torch 2.16, a back end in Python must be the whole process group."""

    supports_splitting = supports_coalescing = False

    def __init__(self, members: Members, backend_name: str, options: Any) -> None:
        communicator = members.communicator
        dist.ProcessGroup.__init__(self, communicator.rank(), communicator.size())
        Calls.__init__(self, members, backend_name, options.timeout)
        self._name = options.group_id

    def getGroupName(self) -> str:
        return str(self._name)

    group_name = property(getGroupName)

    def _get_backend(self, device: torch.device) -> Group:
        return self

    # The names in those releases.
    _allgather_base = Calls.all_gather_single
    allgather_into_tensor_coalesced = Calls.all_gather_single_coalesced
    _reduce_scatter_base = Calls.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Calls.reduce_scatter_single_coalesced
    alltoall_base = Calls.all_to_all_single
    _start_coalescing = Calls.start_coalescing
    _end_coalescing = Calls.end_coalescing


def _hide_from_dynamo() -> None:
    """`torch.compile` would trace the Python that torch's C++ calls back into."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for kind in Calls, Backend, OwnGroup, Work:
        for method in vars(kind).values():
            if code := getattr(inspect.unwrap(method), "__code__", None):
                frames.set_code_exec_strategy(code, skip)


_hide_from_dynamo()
