"""Ringfuse for PyTorch, with the interface of `horovod.torch`."""

from ringfuse._base.optional import require

require("torch", __name__)

from ringfuse import (
    MismatchError,
    RingfuseError,
    ShutdownError,
    allgather_async,
    allgather_object,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall_async,
    barrier,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    broadcast_object,
    gather,
    gather_async,
    grouped_allgather_async,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter_async,
    join,
    poll,
    recv,
    recv_,
    recv_async,
    recv_async_,
    reduce,
    reduce_,
    reduce_async,
    reduce_async_,
    reducescatter_async,
    scatter,
    scatter_async,
    send,
    send_async,
    synchronize,
)
from ringfuse import RingfuseError as HorovodInternalError

from .._adapter import exports
from .._adapter.exports import *
from . import _ddp, _distributed, elastic
from ._batch_norm import SyncBatchNorm
from ._broadcast import broadcast_optimizer_state, broadcast_parameters
from ._collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from ._ddp import compression_hook
from ._optimizer import DistributedOptimizer
from ._sparse import sparse_allreduce_async

_distributed.register()
_ddp.compress_if_asked()

__all__ = [
    "DistributedOptimizer",
    "HorovodInternalError",
    "MismatchError",
    "RingfuseError",
    "ShutdownError",
    "SyncBatchNorm",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "compression_hook",
    "elastic",
    "gather",
    "gather_async",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "recv",
    "recv_",
    "recv_async",
    "recv_async_",
    "reduce",
    "reduce_",
    "reduce_async",
    "reduce_async_",
    "reducescatter",
    "reducescatter_async",
    "scatter",
    "scatter_async",
    "send",
    "send_async",
    "sparse_allreduce_async",
    "synchronize",
]
__all__ += exports.__all__
