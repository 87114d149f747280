"""Tells whether a gradient has been reduced already, so that none is counted twice.

A script may wrap both its tape and its optimizer, and clip or unscale the gradients in between.
"""

from __future__ import annotations

import enum
import weakref
from typing import Any, NamedTuple

import tensorflow as tf

from .._process_sets import ProcessSet
from ._sparse import is_sparse
from ._tensors import underlying
from ._tracing import outermost_graph

_BACKWARD_SCOPES = ("gradient_tape", "gradients")  # Of `GradientTape`, and of `tf.gradients`.
_BY_SCRIPT = -1  # In place of a variable's id.


class State(enum.Enum):
    FRESH = enum.auto()
    REDUCED = enum.auto()
    # Its variable's was, but this tensor cannot be traced to that alone.
    PROBABLY_REDUCED = enum.auto()
    PERHAPS_REDUCED = enum.auto()  # The same, and in another graph, which may no longer be in use.


class _Note(NamedTuple):
    process_set: ProcessSet | None  # None if the gradient stayed on its rank.
    graph: weakref.ref[Any] | None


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
    """The gradient's state, and the set that its variable's gradient was last reduced over.

    Unless it is about to be applied it comes straight from a tape, and nothing can have changed it.
    """
    variable, gradient = underlying(variable), _values(gradient)
    note, doubt = _take_note(variable) if applying else (None, State.FRESH)
    if hasattr(gradient, "_ringfuse_gradient_of"):
        return State.REDUCED, None
    if applying and tf.is_symbolic_tensor(gradient):
        reduced, fresh = _sources_of(gradient, variable)
        if reduced != fresh:
            return State.REDUCED if reduced else State.FRESH, None
    return doubt, note and note.process_set


def _take_note(variable: Any) -> tuple[_Note | None, State]:
    note: _Note | None = getattr(variable, "_ringfuse_note", None)
    if note is None or (note.graph is not None and note.graph() is None):
        return None, State.FRESH
    if (note.graph and note.graph()) is not outermost_graph():
        return note, State.PERHAPS_REDUCED  # It stays: that graph may run again, untraced.
    variable._ringfuse_note = None
    return note, State.PROBABLY_REDUCED


def _sources_of(gradient: Any, variable: Any) -> tuple[bool, bool]:
    """Whether it comes from the variable's reduced gradient, and whether from a fresh one."""
    reduced = fresh = False
    unseen, seen = [gradient], {gradient.op}
    while unseen:
        tensor = unseen.pop()
        source = getattr(tensor, "_ringfuse_gradient_of", None)
        if source is not None:
            by_hand = source == _BY_SCRIPT and tensor.shape.is_compatible_with(gradient.shape)
            reduced |= by_hand or source == id(variable)
        elif any(scope.startswith(_BACKWARD_SCOPES) for scope in tensor.op.name.split("/")):
            fresh = True
        elif tensor.shape.rank != 0 or gradient.shape.rank == 0:  # A mere factor does not count.
            unseen += [each for each in tensor.op.inputs if each.op not in seen]
            seen.update(each.op for each in tensor.op.inputs)
    return reduced, fresh
