"""Ringfuse for JAX: collectives on pytrees, eagerly and under JAX's transformations."""

from ringfuse._base.optional import require

require("jax", __name__)

from .. import allgather_object, barrier, broadcast_object, join
from .._adapter import exports
from .._adapter.exports import *
from ._collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    broadcast_parameters,
    reducescatter,
)
from ._optimizer import DistributedOptimizer
from ._primitive import synchronize

__all__ = [
    "DistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_object",
    "broadcast_parameters",
    "join",
    "reducescatter",
    "synchronize",
]
__all__ += exports.__all__
