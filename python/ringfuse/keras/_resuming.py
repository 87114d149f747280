"""Starts an epoch of `fit` at a later batch.

Keras tells a callback nothing of the object that deals the batches, so this wraps its constructor.
"""

from __future__ import annotations

import importlib
import inspect
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from .._capture.patching import wrap
from ._framework import keras

_IS_KERAS_3 = hasattr(keras, "ops")
_latest = threading.local()


def latest_batches() -> Any:
    """In a callback's `set_model`, the training data's. That of the validation is made later."""
    return getattr(_latest, "batches", lambda: None)()


def skip(batches: Any, count: int) -> None:
    """Before an epoch: has it read past that many batches, and number the rest from there."""
    if _IS_KERAS_3:
        _skip_in_keras_3(batches, count)
        return
    _read_past(batches, batches._ringfuse_iterator, count)
    batches._initial_step = count


def _read_past(batches: Any, iterator: Iterator[Any], count: int) -> None:
    for _ in itertools.islice(iterator, 0 if batches._ringfuse_goes_on else count):
        pass


def _skip_in_keras_3(batches: Any, count: int) -> None:
    def resumed() -> Iterator[Any]:
        delattr(batches, method)
        for first, *last, data in getattr(batches, method)():
            if first + batches.steps_per_execution > count:
                yield first, *last, data
            elif not isinstance(data, list):  # A list has been read already.
                _read_past(batches, data, batches.steps_per_execution)

    # Earlier releases have only the second.
    method = "_enumerate_iterator" if hasattr(batches, "_enumerate_iterator") else "enumerate_epoch"
    setattr(batches, method, resumed)


def _remember(construct: Any, batches: Any, *args: Any, **kwargs: Any) -> None:
    data = kwargs.get("x")
    # A generator that outlived the reset is past the batches that were done.
    goes_on = inspect.isgenerator(data) and inspect.getgeneratorstate(data) != inspect.GEN_CREATED
    construct(batches, *args, **kwargs)
    batches._ringfuse_goes_on, _latest.batches = goes_on, weakref.ref(batches)


def _keep_iterators(enumerate_epochs: Any, batches: Any) -> Iterator[tuple[int, Any]]:
    for epoch, iterator in enumerate_epochs(batches):
        batches._ringfuse_iterator = iterator
        yield epoch, iterator


if _IS_KERAS_3:
    _kind = importlib.import_module("keras.src.trainers.epoch_iterator").EpochIterator
else:
    _kind = importlib.import_module(f"{keras.__name__}.src.engine.data_adapter").DataHandler
    wrap(_kind, "enumerate_epochs", _keep_iterators)
wrap(_kind, "__init__", _remember)
