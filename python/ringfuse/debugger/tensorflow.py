"""The debugger's hook for Keras and for `GradientTape` loops."""

from __future__ import annotations

import functools
import os
from typing import Any, TypeVar

from .._base.optional import require

_tf = require("tensorflow", "ringfuse.debugger.tensorflow")

from . import *
from . import __all__ as _common
from ._record.hook import BaseHook, current_hook
from ._record.on_fit import FitCallback
from ._record.on_tensorflow import feed_of, mark, watch
from ._record.sessions import Session
from ._selection import Label

__all__ = [*_common, "KerasHook", "get_hook"]

_Thing = TypeVar("_Thing")
_unconverted: Any = _tf.autograph.experimental.do_not_convert


class KerasHook(FitCallback, BaseHook, _tf.keras.callbacks.Callback):  # type: ignore[name-defined,misc]
    """A callback for `fit`, `evaluate` and `predict`. While it is open it also sees every tape."""

    def _attach(self, session: Session) -> None:
        _tf.keras.callbacks.Callback.__init__(self)
        super()._attach(session)
        self._follow(session)
        self._feed = feed_of(session)
        watch(_tf.keras)

    def wrap_optimizer(self, optimizer: _Thing) -> _Thing:
        """Returns it as it is: gradients come from the tape, before any averaging."""
        return optimizer

    def register_model(self, model: Any) -> None:
        """Does nothing: a model's layers are seen as they are called."""

    @_unconverted  # type: ignore[untyped-decorator]
    def wrap_tape(self, tape: _Thing) -> _Thing:
        """Returns `tape`. Entering it now begins a step."""
        if not isinstance(tape, _tf.GradientTape):
            raise TypeError(f"tape must be a tf.GradientTape, not {type(tape).__name__}")
        mark(tape)
        return tape

    @_unconverted  # type: ignore[untyped-decorator]
    def save_scalar(
        self, name: str, value: Any, sm_metric: bool = False, timestamp: float | None = None
    ) -> None:
        """Saves `scalar/<name>` in this step, whatever the schedule."""
        save = functools.partial(
            super().save_scalar, name, sm_metric=sm_metric, timestamp=timestamp
        )
        if _tf.executing_eagerly():
            return save(value)
        return self._feed.call_in_turn(save, _tf.reshape(value, []))

    @_unconverted  # type: ignore[untyped-decorator]
    def _save(self, label: Label, value: Any) -> None:
        self._feed.call_in_turn(functools.partial(super()._save, label), value)


def get_hook(
    hook_type: str | None = None,
    json_config_path: str | os.PathLike[str] | None = None,
    create_if_not_exists: bool = False,
) -> KerasHook | None:
    """The process's hook. None if it has none and no config is found, or USE_SMDEBUG is false."""
    if hook_type not in (None, "keras"):
        raise ValueError(f'hook_type must be "keras", not {hook_type!r}')
    hook: KerasHook | None = current_hook(KerasHook, json_config_path, create_if_not_exists)
    return hook
