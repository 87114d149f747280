"""Keeps the debugger's and the profiler's global module hooks out of torch's way."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch.nn.modules import module

from .patching import wrap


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
def allow_global_hooks() -> None:
    # torch warns that they also run for the compiled wrapper, which is what ours rely on.
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )
    if hasattr(torch, "export"):
        wrap(torch.export, "export", _export)
