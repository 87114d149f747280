"""Finds the whole parameters and gradients of a model that FSDP2 has sharded."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from .._tensors import first_non_finite
from .watch import Watch


class Shards:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._searched = weakref.WeakSet[nn.Module]()
        self._watched = weakref.WeakSet[nn.Module]()
        # Of each module that gathers parameters: what their names begin with.
        self.paths = weakref.WeakKeyDictionary[nn.Module, str]()
        # This step's first gradient with a NaN or an infinity. FSDP2 drops it before it is reduced.
        self.non_finite: list[tuple[str, torch.Tensor]] = []

    def find_in(self, root: nn.Module, name: str) -> None:
        if root not in self._searched:
            self._searched.add(root)
            for path, module in root.named_modules():
                if hasattr(module, "unshard") and hasattr(module, "reshard"):
                    self.paths[module] = f"{name}_{path}." if path else f"{name}_"

    def begin_step(self) -> None:
        self.non_finite = []

    def whole_in(self, module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
        """While the module runs: its parameters, but for those that an inner one gathers."""
        inner = [part for part in module.modules() if part is not module and part in self.paths]
        others = {id(parameter) for part in inner for parameter in part.parameters()}
        for path, parameter in module.named_parameters():
            if id(parameter) not in others:
                yield self.paths[module] + path, parameter

    def is_new(self, module: nn.Module) -> bool:
        return module not in self._watched and torch.is_grad_enabled()

    def watch_gradients(self, module: nn.Module) -> None:
        """Once, since FSDP2 uses the same objects in each step."""
        self._watched.add(module)
        for name, parameter in self.whole_in(module):
            if parameter.requires_grad:
                parameter.register_hook(functools.partial(self._look_at, name))  # type: ignore[no-untyped-call]

    def _look_at(self, name: str, gradient: torch.Tensor) -> None:
        if (
            self._watch.is_looking
            and not self.non_finite
            and first_non_finite(gradient) is not None
        ):
            self.non_finite.append((name, gradient))
