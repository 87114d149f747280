"""Ringfuse for Keras, with the interface of `horovod.tensorflow.keras`."""

from .._adapter import exports
from .._adapter.exports import *
from .._comm.objects import allgather_object, broadcast_object
from . import callbacks, elastic
from ._collectives import allgather, allreduce, broadcast, broadcast_global_variables, reducescatter
from ._framework import prepare as _prepare
from ._optimizer import DistributedOptimizer, PartialDistributedOptimizer, load_model
from ._replica_check import allow_local_gradients

_prepare()

__all__ = [
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allgather_object",
    "allow_local_gradients",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "callbacks",
    "elastic",
    "load_model",
    "reducescatter",
]
__all__ += exports.__all__
