"""Parameters of lazy modules, which get their shape and their first values in a forward pass."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.weak import WeakIdKeyDictionary

import ringfuse as rf

_roots: Any = WeakIdKeyDictionary()  # By tensor: its name and its root, until it has been sent.
_hook: Any = None


def broadcast_later(tensor: Tensor, name: str | None, root_rank: int) -> None:
    """Once its module has initialised it, and before the module uses it."""
    global _hook
    _roots[tensor] = name, root_rank
    # A parameter does not know its module, so this looks at every module that runs meanwhile.
    _hook = _hook or nn.modules.module.register_module_forward_pre_hook(_before_forward)


def _before_forward(module: nn.Module, _: object) -> None:
    global _hook
    if not _roots and _hook is not None:
        _hook.remove()
        _hook = None
    if not isinstance(module, LazyModuleMixin):
        return
    initialize = module.initialize_parameters

    def initialize_and_broadcast(*args: Any, **kwargs: Any) -> None:
        del module.initialize_parameters
        initialize(*args, **kwargs)
        _broadcast_now(module)

    if module.has_uninitialized_params():
        module.initialize_parameters = initialize_and_broadcast  # type: ignore[method-assign]
    else:  # The script has filled them since.
        _broadcast_now(module)


def _broadcast_now(module: nn.Module) -> None:
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if tensor in _roots:
            name, root_rank = _roots.pop(tensor)
            rf.broadcast_(tensor, root_rank, name)
