"""The debugger's hook for PyTorch."""

from __future__ import annotations

import os
from typing import Any

from .._base.optional import require

_torch = require("torch", "ringfuse.debugger.torch")

from . import *
from . import __all__ as _common
from ._record.hook import BaseHook, current_hook
from ._record.on_torch import feed_of

__all__ = [*_common, "Hook", "get_hook"]


class Hook(BaseHook):
    """Saves the tensors of the modules that are registered with it."""

    def register_module(self, module: Any) -> None:
        """Each forward call of `module` begins a step."""
        feed = feed_of(self._session)
        if isinstance(module, _torch.nn.modules.loss._Loss):
            return feed.add_loss(module)
        return feed.add_root(_checked("module", module))

    register_hook = register_module

    def register_loss(self, loss_module: Any) -> None:
        """Saves its output as `<its class>_output_0`."""
        feed_of(self._session).add_loss(_checked("loss_module", loss_module))

    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Saves a functional loss or a metric as `<tensor_name>_output_0`."""
        super().record_tensor_value(f"{tensor_name}_output_0", tensor_value)


def _checked(name: str, module: Any) -> Any:
    if not isinstance(module, _torch.nn.Module):
        raise ValueError(f"{name} must be a torch.nn.Module, not {module!r}")
    return module


def get_hook(
    json_config_path: str | os.PathLike[str] | None = None, create_if_not_exists: bool = False
) -> Hook | None:
    """The process's hook. None if it has none and no config is found, or USE_SMDEBUG is false."""
    hook: Hook | None = current_hook(Hook, json_config_path, create_if_not_exists)
    return hook
