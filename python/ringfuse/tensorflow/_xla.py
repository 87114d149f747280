"""Keeps Keras 3 from compiling collectives with XLA, which it would choose when there is a GPU."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import tensorflow as tf

from .._adapter.gradients import is_shared
from .._adapter.keras_models import owner_of_compile, remember_compiled_models
from .._comm.process_sets import global_process_set

_WHY = "XLA cannot compile Ringfuse's collectives, which call back into Python"


def refuse_xla() -> None:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise NotImplementedError(
            f"{_WHY}. Use jit_compile=False here; a function that this one calls may have it on."
        )


def _is_distributed(optimizer: Any) -> bool:
    return hasattr(getattr(optimizer, "inner_optimizer", optimizer), "register_local_var")


def guard_compile() -> None:
    """Wraps `Model.compile`, since an optimizer is never told of its model."""
    model_type = tf.keras.Model
    remember_compiled_models(model_type)
    if not hasattr(tf.keras, "ops") or tf.keras.backend.backend() != "tensorflow":
        return
    owner = owner_of_compile(model_type)
    original = owner.compile
    signature = inspect.signature(original)

    @functools.wraps(original)
    def compile(model: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(model, *args, **kwargs)
        wanted = call.arguments.get("jit_compile", "auto")
        distributed = _is_distributed(call.arguments.get("optimizer"))
        if wanted == "auto":
            own_step = type(model).train_step is not model_type.train_step  # It may use a tape.
            if distributed or (own_step and is_shared(global_process_set)):
                call.arguments["jit_compile"] = False
        elif wanted and distributed:
            raise ValueError(f"jit_compile=True cannot work with a DistributedOptimizer: {_WHY}")
        return original(*call.args, **call.kwargs)

    owner.compile = compile
