"""Makes it an error to run a `tf.function` with a `size()` or `rank()` from before a reset."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .._comm import world
from .._comm.elastic_client import is_elastic
from .._comm.process_sets import on_read, on_reset
from ._tracing import unconverted
from ._variables import zeros

_current: dict[str, Any] = {}  # Variables, by the name of the function whose value each holds.


@unconverted
def _guard(fact: str) -> None:
    if not (tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions()):
        return
    traced = getattr(world, fact)()
    as_tensor = f"{fact}_op() or " if not fact.startswith("cross") else ""
    advice = f"Use {as_tensor}an argument, or define the function inside the one that `run` wraps"
    if tf.__internal__.get_enclosing_xla_context() is not None:  # XLA drops assertions.
        raise ValueError(
            f"a function that XLA compiles would keep its {fact}() after an elastic reset; pass "
            "the value as an argument"
        )
    if fact not in _current:
        with tf.init_scope(), tf.device("/CPU:0"):
            _current[fact] = zeros((), tf.int64, f"ringfuse_{fact}")
            _current[fact].assign(traced)
    message = f"this tf.function was traced when {fact}() was {traced}, and an elastic reset has "
    tf.debugging.Assert(_current[fact] == traced, [f"{message}changed that. {advice}."])


def _update() -> None:
    for fact, variable in _current.items():
        variable.assign(getattr(world, fact)())


def guard_traced_facts() -> None:
    if is_elastic():
        on_read.append(_guard)
        on_reset.append(_update)
