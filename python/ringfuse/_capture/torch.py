"""Tells listeners of each backward pass, and keeps their global module hooks out of torch's way."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.nn.modules import module

from .patching import wrap

is_compiling: Callable[[], bool] = (
    getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling  # Before 2.3.
)


class BackwardListener(Protocol):
    def begin_backward(self, roots: Any) -> Any:
        """Returns what `end_backward` gets. Passes may be nested."""

    def end_backward(self, begun: Any, /) -> None: ...


listeners: list[BackwardListener] = []


def _backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or not listeners:
        return original(*args, **kwargs)
    roots = args[0] if args else kwargs.get("tensors")
    begun = [(listener, listener.begin_backward(roots)) for listener in listeners]
    try:
        return original(*args, **kwargs)
    finally:
        for listener, token in reversed(begun):
            listener.end_backward(token)


def _export(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A strict export fails if there is any global hook."""
    ours = [
        (hooks, key, hooks.pop(key))
        for hooks in (module._global_forward_pre_hooks, module._global_forward_hooks)
        for key, hook in list(hooks.items())
        if str(getattr(hook, "__module__", "")).startswith("ringfuse.")
    ]
    try:
        return original(*args, **kwargs)
    finally:
        for hooks, key, hook in ours:
            hooks[key] = hook


@functools.cache
def patch_torch() -> None:
    wrap(torch.autograd, "backward", _backward)
    # torch warns that they also run for the compiled wrapper, which is what ours rely on.
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )
    if hasattr(torch, "export"):
        wrap(torch.export, "export", _export)
