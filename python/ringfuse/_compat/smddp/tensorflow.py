"""`smdistributed.dataparallel.tensorflow`, in terms of `ringfuse.tensorflow`."""

from __future__ import annotations

import enum
from typing import Any

import ringfuse.tensorflow as rf
from ringfuse.tensorflow import (
    BroadcastGlobalVariablesHook,
    Compression,
    broadcast,
    broadcast_global_variables,
    broadcast_variables,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)

from ..._adapter.gradients import Options, checked_reduction
from ..._comm.compression import Compressor
from ...tensorflow._optimizer import wrap
from ...tensorflow._tracing import unconverted

__all__ = [
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "ReduceOp",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_variables",
    "init",
    "local_rank",
    "local_size",
    "oob_allreduce",
    "overlap",
    "rank",
    "shutdown",
    "size",
]


class ReduceOp(enum.IntEnum):
    AVERAGE = rf.Average
    SUM = rf.Sum
    MIN = rf.Min
    MAX = rf.Max


def _average_only(op: int, what: str) -> None:
    if op != ReduceOp.AVERAGE:
        raise ValueError(f"{what} supports only ReduceOp.AVERAGE")


def _no_devices(device_dense: str, device_sparse: str) -> None:
    if device_dense or device_sparse:
        raise NotImplementedError("device_dense and device_sparse are not supported")


def init() -> None:
    """Joins the job. It may be called only once."""
    if rf.is_initialized():
        raise RuntimeError("init() has been called already")
    rf.init()


@unconverted
def allreduce(
    tensor: Any,
    param_index: int,
    num_params: int,
    compression: Compressor = Compression.none,
    op: int = ReduceOp.AVERAGE,
) -> Any:
    """Reduces the gradient of one of `num_params` variables. Ranks pair it by `param_index`."""
    if not 0 <= param_index < num_params:
        raise ValueError(f"param_index must be from 0 to {num_params - 1}, not {param_index}")
    if tensor is None:
        return None
    name = f"gradient.{param_index}.of.{num_params}"
    return rf.allreduce(tensor, compression=compression, op=op, name=name, ignore_name_scope=True)


@unconverted
def oob_allreduce(
    tensor: Any, compression: Compressor = Compression.none, op: int = ReduceOp.AVERAGE
) -> Any:
    """Returns the average of a tensor that is no gradient, such as a loss."""
    _average_only(op, "oob_allreduce")
    return rf.allreduce(tensor, compression=compression)


@unconverted
def overlap(tensor: Any) -> Any:
    """Returns `tensor`. It was a hint to XLA."""
    return tensor


@unconverted
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = ReduceOp.AVERAGE,
) -> Any:
    """Wraps a tape, so that `gradient` reduces over the ranks."""
    _no_devices(device_dense, device_sparse)
    return rf.DistributedGradientTape(gradtape, "", "", compression, sparse_as_dense, op)


@unconverted
def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = ReduceOp.AVERAGE,
    bucket_cap_mb: float = 25,
) -> Any:
    """Returns an optimizer that applies the ranks' average gradients."""
    _no_devices(device_dense, device_sparse)
    _average_only(op, "DistributedOptimizer")
    if not bucket_cap_mb > 0:
        raise ValueError(f"bucket_cap_mb must be positive, not {bucket_cap_mb}")
    reduction = checked_reduction(op, 1, compression, rf.global_process_set)
    options = Options(reduction, sparse_as_dense, bucket_bytes=max(int(bucket_cap_mb * 2**20), 1))
    return wrap(optimizer, name, use_locking, options)
