"""`smdistributed.dataparallel.torch`, in terms of `torch.distributed` on Ringfuse's back end.

Importing it sets RANK, WORLD_SIZE and LOCAL_RANK, which these scripts read, from the launcher's.
"""

from __future__ import annotations

import inspect
import os
from contextlib import AbstractContextManager
from typing import Any

import ringfuse.torch  # noqa: F401 - It registers the back end, or says that torch is missing.

# isort: split
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed import (
    all_gather,
    all_reduce,
    barrier,
    get_rank,
    get_world_size,
    group,
    is_initialized,
)
from torch.nn import Module, parallel

from ...torch._distributed import SAGEMAKER_NAME
from ...torch._distributed.joining import export_ranks

__all__ = [
    "ReduceOp",
    "all_gather",
    "all_reduce",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "group",
    "init_process_group",
    "is_available",
    "is_initialized",
]

export_ranks()


class ReduceOp:
    AVERAGE = dist.ReduceOp.AVG
    SUM = dist.ReduceOp.SUM
    MIN = dist.ReduceOp.MIN
    MAX = dist.ReduceOp.MAX


def is_available() -> bool:
    """Whether a launcher started this process."""
    return "WORLD_SIZE" in os.environ


def init_process_group(*args: Any, **kwargs: Any) -> None:
    """Joins the job. The arguments are ignored, since the launcher knows the ranks."""
    if is_available():
        dist.init_process_group(SAGEMAKER_NAME)
    else:
        dist.init_process_group(SAGEMAKER_NAME, store=HashStore(), rank=0, world_size=1)


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def broadcast(tensor: Any, src: int = 0, group: Any = None, async_op: bool = False) -> Any:
    return dist.broadcast(tensor, src, group, async_op)


def all_to_all_single(
    output_t: Any,
    input_t: Any,
    output_split_sizes: list[int] | None = None,
    input_split_sizes: list[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    splits = output_split_sizes, input_split_sizes
    return dist.all_to_all_single(output_t, input_t, *splits, group, async_op)


class DistributedDataParallel(Module):
    """torch's, made at the first pass: these scripts move the model to its GPU after the wrapping.

    As in the original, buffers are not sent, so one rank may evaluate alone.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Any = None,
        output_device: Any = None,
        broadcast_buffers: bool = True,
        process_group: Any = None,
        bucket_cap_mb: int | None = None,
        find_unused_parameters: bool = False,
    ) -> None:
        super().__init__()
        self.module = module
        known = inspect.signature(parallel.DistributedDataParallel).parameters
        self._options = {
            "process_group": process_group,
            **({"bucket_cap_mb": bucket_cap_mb} if bucket_cap_mb else {}),
            "find_unused_parameters": find_unused_parameters,
            "forward_sync_buffers"
            if "forward_sync_buffers" in known
            else "broadcast_buffers": False,
        }
        self._made: list[Any] = []  # In a list, so that it is no submodule.
        for parameter in module.parameters():  # Through the host, since ranks may yet share a GPU.
            roots = parameter.detach().cpu()
            broadcast(roots, 0, process_group)
            parameter.detach().copy_(roots)

    def _wrap(self) -> Any:
        if not self._made:
            make = parallel.DistributedDataParallel
            self._made.append(make(self.module, **self._options))
        return self._made[0]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self._wrap() if torch.is_grad_enabled() else self.module)(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Within this, gradients only add up on their rank."""
        context: AbstractContextManager[None] = self._wrap().no_sync()
        return context
