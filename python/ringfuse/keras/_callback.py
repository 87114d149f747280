"""The base of the callbacks."""

from __future__ import annotations

from typing import Any

from ._framework import is_keras_3, keras


class Callback(keras.callbacks.Callback):
    def set_model(self, model: Any) -> None:
        if hasattr(keras, "ops") and hasattr(model, "train_step") and not is_keras_3(model):
            raise TypeError(
                "the model is from tf-keras, but Ringfuse's callbacks are for Keras 3: set "
                "TF_USE_LEGACY_KERAS=1 before you import them"
            )
        super().set_model(model)
