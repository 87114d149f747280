"""Fast collective communication for data-parallel training, with Horovod's interface."""

from ._collectives import (
    allgather,
    allgather_async,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
)
from ._compression import Compression
from ._core import MismatchError, RingfuseError, ShutdownError, __version__
from ._handles import poll, synchronize
from ._job import init, is_initialized, local_rank, local_size, rank, shutdown, size
from ._objects import allgather_object, broadcast_object
from ._process_sets import global_process_set
from ._reduce_ops import Average, Max, Min, Product, Sum
from ._timeline.recording import span, start_timeline, stop_timeline

__all__ = [
    "Average",
    "Compression",
    "Max",
    "Min",
    "MismatchError",
    "Product",
    "RingfuseError",
    "ShutdownError",
    "Sum",
    "__version__",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "global_process_set",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "shutdown",
    "size",
    "span",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]
