"""What Keras adds to its back end's phases: its models and its optimizers."""

from __future__ import annotations

from typing import Any

from ..._capture.patching import wrap
from ..._comm.observers import OPTIMIZER, OTHER
from .recorder import Recorder


def watch(recorder: Recorder, keras: Any) -> None:
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from . import on_tensorflow

        steps = on_tensorflow.watch(recorder)
        wrap(keras.Model, "__call__", steps.call_model)
    elif backend != "torch":
        return recorder.note(f"the steps of Keras's {backend} back end are not seen")

    def apply(original: Any, *args: Any, **kwargs: Any) -> Any:
        if backend == "tensorflow" and not steps.is_eager():
            return original(*args, **kwargs)
        recorder.enter(OPTIMIZER)
        try:
            return original(*args, **kwargs)
        finally:
            recorder.enter(OTHER)

    optimizer = keras.optimizers.Optimizer
    return wrap(optimizer, "apply" if hasattr(optimizer, "apply") else "apply_gradients", apply)
