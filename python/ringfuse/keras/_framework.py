"""The Keras that `tf.keras` would be, and the module that works with its back end."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

from .._adapter.keras_models import remember_compiled_models
from .._base.optional import require

_WANTS_LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")

keras: Any = require("tf_keras" if _WANTS_LEGACY else "keras", "ringfuse.keras")


def is_keras_3(thing: Any) -> bool:
    """Whether an optimizer or a model is from Keras 3, and not from Keras 2 or tf-keras."""
    return any(kind.__name__ == "KerasSaveable" for kind in type(thing).__mro__)


def number_in(variable: Any) -> float:
    read = keras.ops.convert_to_numpy if hasattr(keras, "ops") else keras.backend.get_value
    return float(read(variable))


@functools.cache
def _module_for(name: str) -> Any:
    if name not in ("tensorflow", "torch", "jax"):
        raise NotImplementedError(
            f"ringfuse.keras cannot work with Keras's {name} back end, which cannot train: set "
            "KERAS_BACKEND to tensorflow, torch or jax"
        )
    return importlib.import_module(f"._on_{name}", __package__)


def backend() -> Any:
    """`_on_tensorflow`, `_on_torch` or `_on_jax`, which have the same names."""
    return _module_for(keras.backend.backend())


def prepare() -> None:
    """`model.compile(DistributedOptimizer(...))` finds `compile` before it wraps the optimizer."""
    remember_compiled_models(keras.Model)
    if keras.backend.backend() == "tensorflow":
        backend()
