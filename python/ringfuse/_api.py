"""The names that `import ringfuse` gives."""

import os

from ._base.environment import DEBUG_VARIABLE, PROFILE_VARIABLE
from ._comm.collectives import (
    allgather,
    allgather_async,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
)
from ._comm.compression import Compression
from ._comm.features import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from ._comm.handles import poll, synchronize
from ._comm.join import join
from ._comm.memory import empty
from ._comm.messages import recv, recv_, recv_async, recv_async_, send, send_async
from ._comm.objects import allgather_object, broadcast_object
from ._comm.observers import on_init
from ._comm.place import cross_rank, cross_size, local_rank, local_size, rank, size
from ._comm.process_sets import ProcessSet, add_process_set, global_process_set, remove_process_set
from ._comm.reduce_ops import Adasum, Average, Max, Min, Product, Sum
from ._comm.reductions import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
)
from ._comm.rooted import (
    gather,
    gather_async,
    reduce,
    reduce_,
    reduce_async,
    reduce_async_,
    scatter,
    scatter_async,
)
from ._comm.timeline import span, start_timeline, stop_timeline
from ._comm.world import init, is_homogeneous, is_initialized, shutdown
from ._core import Communicator, MismatchError, RingfuseError, ShutdownError, __version__
from ._launch.function import run

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "Max",
    "Min",
    "MismatchError",
    "ProcessSet",
    "Product",
    "RingfuseError",
    "ShutdownError",
    "Sum",
    "__version__",
    "add_process_set",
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
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "empty",
    "gather",
    "gather_async",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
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
    "remove_process_set",
    "rocm_built",
    "run",
    "scatter",
    "scatter_async",
    "send",
    "send_async",
    "shutdown",
    "size",
    "span",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]


def _start_recording(communicator: Communicator, began: float) -> None:
    """Each is loaded only if the launcher or a job has asked for it."""
    if os.environ.get(PROFILE_VARIABLE):
        from .profiler._record import automatic as profiler

        profiler.on_init(communicator, began)
    if os.environ.get(DEBUG_VARIABLE):  # A script may use no framework that would start it.
        from .debugger._record import automatic as debugger

        debugger.on_import("ringfuse")


on_init.append(_start_recording)
