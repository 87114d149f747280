"""The state of a PyTorch job: a handler for each model, optimizer and sampler."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

import ringfuse as rf

from ...elastic import ObjectState
from .._broadcast import broadcast_optimizer_state, broadcast_parameters
from ._sampler import ElasticSampler


class StateHandler:
    """Saves, restores and sends one value of a `TorchState`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        # An optimizer keeps the tensors that it is given, and the copy may be needed again.
        self.value.load_state_dict(copy.deepcopy(self._saved))

    def sync(self) -> None:
        self.value.load_state_dict(rf.broadcast_object(self.value.state_dict()))


class _ModelHandler(_StateDictHandler):
    def sync(self) -> None:
        entries = self.value.state_dict()
        tensors = {name: each for name, each in entries.items() if isinstance(each, Tensor)}
        broadcast_parameters(tensors, 0)
        if extras := {name: each for name, each in entries.items() if name not in tensors}:
            self.value.load_state_dict({**entries, **rf.broadcast_object(extras)})


class _OptimizerHandler(_StateDictHandler):
    def sync(self) -> None:
        broadcast_optimizer_state(self.value, 0)
        self.value.zero_grad()


_registry: list[tuple[type, type[StateHandler]]] = [
    (nn.Module, _ModelHandler),
    (Optimizer, _OptimizerHandler),
    (ElasticSampler, _StateDictHandler),
    # Sent as an object, a scheduler would arrive with a copy of its optimizer, and steer that.
    (LRScheduler, _StateDictHandler),
    (ReduceLROnPlateau, _StateDictHandler),
]


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """The types that have a handler. The first that fits a value counts."""
    return _registry


def set_handler_registry(registry: list[tuple[type, type[StateHandler]]]) -> None:
    """Replaces them, for the states that are made from now on."""
    global _registry
    _registry = list(registry)


class TorchState(ObjectState):
    """Its arguments become attributes. Those with a handler are copied by a save."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {}
        for name, value in values.items():
            if handler := next((h for kind, h in _registry if isinstance(value, kind)), None):
                handlers[name] = handler(value)
        self._handlers = handlers
        super().__init__(**{name: value for name, value in values.items() if name not in handlers})
        self._assign({name: values[name] for name in handlers})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def reset(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler.value, ElasticSampler):
                handler.value.reset()
