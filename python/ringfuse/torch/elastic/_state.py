"""The state of a PyTorch job: a handler for each model, optimizer and sampler."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

import ringfuse as rf

from ...elastic import ObjectState
from ...elastic._snapshot import parts_of
from .._broadcast import broadcast_optimizer_state, broadcast_parameters
from .._parameters import list_parameters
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
    def restore(self) -> None:
        # A lazy parameter that has had its first values since the save keeps what it has.
        shaped = {name: each for name, each in self._saved.items() if not is_lazy(each)}
        if len(shaped) == len(self._saved):
            super().restore()
        else:
            self.value.load_state_dict(copy.deepcopy(shaped), strict=False)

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


class _ParameterHandler(StateHandler):
    """In place, since an optimizer refers to the parameter itself."""

    def save(self) -> None:
        self._saved = self.value.detach().clone()

    def restore(self) -> None:
        self.value.detach().copy_(self._saved)

    def sync(self) -> None:
        broadcast_parameters([self.value], 0)


def _handler_for(value: Any) -> type[StateHandler] | None:
    if handler := next((each for kind, each in _registry if isinstance(value, kind)), None):
        return handler
    # Such as a GradScaler, which the script goes on using under a name of its own.
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return _StateDictHandler if has_state and not isinstance(value, type) else None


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


def _modules_in(handlers: Iterable[StateHandler]) -> list[nn.Module]:
    return [each.value for each in handlers if isinstance(each.value, nn.Module)]


def _unnamed_handlers(plain: dict[str, Any], named: Iterable[StateHandler]) -> list[StateHandler]:
    """For what must not be replaced by a copy: modules in a list, say, or loose parameters."""
    named, parts = list(named), {id(part): part for part in parts_of(plain)}
    for handler in named:
        parts.pop(id(handler.value), None)
    handlers = [kind(part) for part in parts.values() if (kind := _handler_for(part))]
    optimizers = [each.value for each in named + handlers if isinstance(each.value, Optimizer)]
    loose: list[Tensor] = [part for part in parts.values() if isinstance(part, nn.Parameter)]
    loose += [parameter for each in optimizers for parameter in list_parameters(each)]
    covered = {p for module in _modules_in(named + handlers) for p in module.parameters()}
    rest = [p for p in dict.fromkeys(loose) if p not in covered and not is_lazy(p)]
    return [*handlers, *map(_ParameterHandler, rest)]


class TorchState(ObjectState):
    """Its arguments become attributes. Those with a handler are restored in place."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {}
        for name, value in values.items():
            if handler := _handler_for(value):
                handlers[name] = handler(value)
        plain = {name: value for name, value in values.items() if name not in handlers}
        self._handlers, self._unnamed = handlers, _unnamed_handlers(plain, handlers.values())
        super().__init__(**plain)
        self._assign({name: values[name] for name in handlers})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def _all_handlers(self) -> list[StateHandler]:
        return [*self._handlers.values(), *self._unnamed]

    def _live_objects(self) -> list[Any]:
        live = [handler.value for handler in self._all_handlers()]
        for module in _modules_in(self._all_handlers()):
            live += [*module.modules(), *module.parameters(), *module.buffers()]
        return live

    def save(self) -> None:
        for handler in self._all_handlers():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._all_handlers():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._all_handlers():
            handler.sync()
        super().sync()

    def reset(self) -> None:
        for handler in self._all_handlers():
            if isinstance(handler.value, ElasticSampler):
                handler.value.reset()
