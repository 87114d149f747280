"""The Keras models that have been compiled, since an optimizer is never told of its model."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from .._capture.patching import wrap

compiled_models: weakref.WeakSet[Any] = weakref.WeakSet()


def owner_of(model_type: type, method: str) -> Any:
    """Wrap it there: Keras does not compile a loaded model whose class overrides `compile`."""
    return next(kind for kind in model_type.__mro__ if method in vars(kind))


@functools.cache
def remember_compiled_models(model_type: type) -> None:
    wrap(owner_of(model_type, "compile"), "compile", _remember)


def _remember(compile: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    compiled_models.add(model)
    return compile(model, *args, **kwargs)
