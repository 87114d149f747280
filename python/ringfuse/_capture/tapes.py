"""Tells listeners what TensorFlow's `GradientTape`s do."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .patching import wrap


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tapes: list[int] = []  # Those that record, by `identity_of`.
        self.gradients = 0  # How many calls that differentiate it is within.


thread = _Thread()
# Each is called with the tape, before the tape itself acts.
on_enter: list[Callable[[Any], None]] = []
on_exit: list[Callable[[Any], None]] = []
before_gradient: list[Callable[[Any], None]] = []
# With the tape, the target, the sources and their gradients.
after_gradient: list[Callable[[Any, Any, Any, Any], None]] = []


def identity_of(tape: Any) -> int:
    """A distributed tape has that of the one that it wraps."""
    return id(vars(tape))


def _enter(original: Any, tape: Any) -> Any:
    for listener in on_enter:
        listener(tape)
    result = original(tape)
    thread.tapes.append(identity_of(tape))
    return result


def _exit(original: Any, tape: Any, *details: Any) -> Any:
    with contextlib.suppress(ValueError):
        thread.tapes.remove(identity_of(tape))
    for listener in on_exit:
        listener(tape)
    return original(tape, *details)


def _differentiate(original: Any, *args: Any, **kwargs: Any) -> Any:
    thread.gradients += 1
    try:
        return original(*args, **kwargs)
    finally:
        thread.gradients -= 1


def _gradient(
    original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    for before in before_gradient:
        before(tape)
    gradients = _differentiate(original, tape, target, sources, *args, **kwargs)
    for after in after_gradient:
        after(tape, target, sources, gradients)
    return gradients


@functools.cache
def patch_tapes() -> None:
    for name, around in ("__enter__", _enter), ("__exit__", _exit), ("gradient", _gradient):
        wrap(tf.GradientTape, name, around)
    for name in "jacobian", "batch_jacobian":
        wrap(tf.GradientTape, name, _differentiate)
