"""Ringfuse for TensorFlow, with the interface of `horovod.tensorflow`."""

from ringfuse._base.optional import require

require("tensorflow", __name__)

from .._adapter import exports
from .._adapter.exports import *
from . import elastic
from ._batch_norm import SyncBatchNormalization
from ._broadcast import (
    BroadcastGlobalVariablesHook,
    allgather_object,
    broadcast_,
    broadcast_global_variables,
    broadcast_object,
    broadcast_object_fn,
    broadcast_variables,
)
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
from ._job_ops import join, local_rank_op, local_size_op, process_set_included_op, rank_op, size_op
from ._optimizer import DistributedOptimizer
from ._strategy import strategy
from ._tape import DistributedGradientTape, PartialDistributedGradientTape
from ._traced_facts import guard_traced_facts as _guard_traced_facts
from ._xla import guard_compile as _guard_compile

_guard_compile()
_guard_traced_facts()

__all__ = [
    "BroadcastGlobalVariablesHook",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "elastic",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
    "strategy",
]
__all__ += exports.__all__
