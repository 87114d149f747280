"""Tells whether a gradient has been reduced already, so that none is counted twice.

A script may wrap both its tape and its optimizer, and clip or unscale the gradients in between.
"""

from __future__ import annotations

import collections
import enum
import weakref
from typing import Any, NamedTuple

import tensorflow as tf

from .._process_sets import ProcessSet
from ._sparse import is_sparse
from ._tracing import outermost_graph

_BACKWARD_SCOPES = ("gradient_tape", "gradients")  # Of `GradientTape`, and of `tf.gradients`.
_BY_SCRIPT = -1  # In place of a variable's id.


class State(enum.Enum):
    FRESH = enum.auto()
    REDUCED = enum.auto()
    PROBABLY_REDUCED = enum.auto()  # Its variable's was, but this tensor cannot be traced to that.


class _Note(NamedTuple):
    process_set: ProcessSet | None  # None if the gradient stayed on its rank.
    graph: weakref.ref[Any] | None


def underlying(variable: Any) -> Any:
    """The `tf.Variable` inside a variable of Keras 3. Anything else is returned as it is."""
    return variable.value if hasattr(variable, "path") else variable


def _values(gradient: Any) -> Any:
    return gradient.values if is_sparse(gradient) else gradient


def note_allreduce(output: Any) -> None:
    """For a script that reduces its gradients by hand."""
    _values(output)._ringfuse_gradient_of = _BY_SCRIPT


def note_gradient(gradient: Any, variable: Any, process_set: ProcessSet | None) -> None:
    variable, graph = underlying(variable), outermost_graph()
    _values(gradient)._ringfuse_gradient_of = id(variable)
    variable._ringfuse_note = _Note(process_set, graph and weakref.ref(graph))


def examine(gradient: Any, variable: Any, applying: bool) -> tuple[State, ProcessSet | None]:
    """The gradient's state, and where it was probably reduced.

    Unless it is about to be applied it comes straight from a tape, and nothing can have changed it.
    """
    variable, gradient = underlying(variable), _values(gradient)
    note: _Note | None = getattr(variable, "_ringfuse_note", None) if applying else None
    # A note from another graph stays, since that graph may run again without being traced.
    if note and (note.graph and note.graph()) is outermost_graph():
        variable._ringfuse_note = None
    if getattr(gradient, "_ringfuse_gradient_of", None) in (id(variable), _BY_SCRIPT):
        return State.REDUCED, None
    if note is None:
        return State.FRESH, None
    if tf.is_symbolic_tensor(gradient):
        return _trace_back(gradient, id(variable)), note.process_set
    return State.PROBABLY_REDUCED, note.process_set


def _trace_back(gradient: Any, variable_id: int) -> State:
    """Searches breadth first, so the nearest source decides."""
    queue, seen = collections.deque([gradient]), {gradient.op}
    while queue:
        tensor = queue.popleft()
        source = getattr(tensor, "_ringfuse_gradient_of", None)
        if source == variable_id:
            return State.REDUCED
        if source is not None:
            continue
        if any(scope.startswith(_BACKWARD_SCOPES) for scope in tensor.op.name.split("/")):
            return State.FRESH
        queue.extend(each for each in tensor.op.inputs if each.op not in seen)
        seen.update(each.op for each in tensor.op.inputs)
    return State.PROBABLY_REDUCED
