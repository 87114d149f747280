"""Saves tensors during training, and finds out from them why a job is not learning."""

from __future__ import annotations

from .._rules.modes import modes
from ._record.hook import del_hook, set_hook
from ._settings import Collection, CollectionKeys, ReductionConfig, SaveConfig, SaveConfigMode
from .trials import create_trial

__all__ = [
    "Collection",
    "CollectionKeys",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "del_hook",
    "modes",
    "set_hook",
]
