"""Elastic training for PyTorch, with the interface of `horovod.torch.elastic`."""

from ...elastic import run
from ._sampler import ElasticSampler
from ._state import StateHandler, TorchState, get_handler_registry, set_handler_registry

__all__ = [
    "ElasticSampler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "run",
    "set_handler_registry",
]
