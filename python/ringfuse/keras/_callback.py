"""The base of the callbacks, and their place among the others in `fit`."""

from __future__ import annotations

from typing import Any

from .._capture.patching import wrap
from ._framework import is_keras_3, keras
from ._replica_check import ReplicaCheck


class Callback(keras.callbacks.Callback):
    def set_model(self, model: Any) -> None:
        if hasattr(keras, "ops") and hasattr(model, "train_step") and not is_keras_3(model):
            raise TypeError(
                "the model is from tf-keras, but Ringfuse's callbacks are for Keras 3: set "
                "TF_USE_LEGACY_KERAS=1 before you import them"
            )
        super().set_model(model)

    def must_precede(self, other: Any) -> bool:
        """Whether that callback would see wrong values if it ran first."""
        return False


def _arranged(callbacks: list[Any]) -> list[Any]:
    for own in [each for each in callbacks if isinstance(each, Callback)]:
        place = callbacks.index(own)
        early = [each for each in callbacks[:place] if own.must_precede(each)]
        others = [each for each in callbacks[:place] if each not in early]
        callbacks = [*others, own, *early, *callbacks[place + 1 :]]
    has_check = any(isinstance(each, ReplicaCheck) for each in callbacks)
    return callbacks if has_check else [ReplicaCheck(), *callbacks]


def _make_list(construct: Any, self: Any, callbacks: Any = None, *args: Any, **kwargs: Any) -> None:
    flat = _flatten(callbacks) if callbacks else []
    if any(isinstance(each, Callback) for each in flat):
        callbacks = _arranged(flat)
    construct(self, callbacks, *args, **kwargs)


def _flatten(callbacks: Any) -> list[Any]:
    if not isinstance(callbacks, (list, tuple)):
        return [callbacks]
    return [callback for each in callbacks for callback in _flatten(each)]


wrap(keras.callbacks.CallbackList, "__init__", _make_list)  # A callback is not told of the others.
