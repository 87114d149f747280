"""Saves the inputs and outputs of a PyTorch model's parts, during one forward pass."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..._capture.torch import is_compiling
from .._selection import Label
from .recorder import Recorder, guarded

_KINDS: dict[type, str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu",
    nn.Tanh: "tanh",
    nn.Sigmoid: "sigmoid",
}
_FUNCTIONS = {
    getattr(owner, name + suffix): name
    for name in ("relu", "tanh", "sigmoid")
    for owner in (torch, torch.Tensor, nn.functional)
    for suffix in ("", "_")
    if hasattr(owner, name + suffix)
}
_SIDES = ("input", "output")
_PROBES = [
    Label(f"{k}_{side}_0", (), f"{k}_{side}") for k in set(_KINDS.values()) for side in _SIDES
]


@functools.cache
def _kind_of(module_type: type) -> str:
    kinds = {**_KINDS, nn.Embedding: "embedding", nn.Conv2d: "image"}
    return next((kind for each, kind in kinds.items() if issubclass(module_type, each)), "")


@functools.lru_cache(1 << 16)
def _label(path: str, side: str, index: int, kind: str) -> Label:
    has_role = kind and index == 0 and (side == "input" or kind in _KINDS.values())
    return Label(f"{path}_{side}_{index}", ("layers",), f"{kind}_{side}" if has_role else "")


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)


class Activations(TorchFunctionMode):
    """As a mode, it also sees `F.relu` and its like, which no module hook does."""

    def __init__(self, recorder: Recorder, paths: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.recorder, self._paths = recorder, paths
        self._running: list[tuple[nn.Module, str, str]] = []
        self._calls = collections.Counter[str]()
        self._has_image = self._is_mode = False

    @staticmethod
    def may_be_wanted(recorder: Recorder) -> bool:
        collections = map(recorder.selection.collection, recorder.due)
        return any(each.include_regex or each.name in ("all", "layers") for each in collections)

    def watch_functions(self) -> None:
        if any(map(self.recorder.wants, _PROBES)):
            self._is_mode = True
            self.__enter__()  # type: ignore[no-untyped-call]

    def finish(self) -> None:
        if self._is_mode:
            self._is_mode = False
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def before(self, module: nn.Module, inputs: Any) -> None:
        if (path := self._paths.get(module)) is not None:
            kind = _kind_of(type(module))  # type: ignore[arg-type]
            if kind == "image":  # Only the first convolution's input is one.
                kind, self._has_image = "" if self._has_image else kind, True
            self._running.append((module, path := self._numbered(path), kind))
            self._save(path, "input", inputs, kind)

    def after(self, module: nn.Module, outputs: Any) -> None:
        if self._running and self._running[-1][0] is module:
            _, path, kind = self._running.pop()
            self._save(path, "output", outputs, kind)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind = None if is_compiling() else _FUNCTIONS.get(function)
        if not kind or not self._running or self._running[-1][2]:
            return function(*args, **(kwargs or {}))
        path = self._numbered(f"{self._running[-1][1]}.{kind}")
        self._save(path, "input", args[:1], kind)
        self._save(path, "output", output := function(*args, **(kwargs or {})), kind)
        return output

    def _numbered(self, path: str) -> str:
        """A part that runs several times gets `:1`, `:2` and so on after its first call."""
        calls = self._calls[path]
        self._calls[path] += 1
        return f"{path}:{calls}" if calls else path

    @guarded
    def _save(self, path: str, side: str, values: Any, kind: str) -> None:
        for index, tensor in enumerate(_tensors_in(values)):
            self.recorder.save(_label(path, side, index, kind), tensor)
