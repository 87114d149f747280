"""Tells whether a gradient has been reduced already, so that none is counted twice.

A script may wrap both its tape and its optimizer, and clip or unscale the gradients in between.
"""

from __future__ import annotations

import enum
import functools
import weakref
from typing import Any, NamedTuple

import tensorflow as tf

from .._adapter.gradients import two_routes_message
from .._capture.tapes import after_gradient, patch_tapes
from .._comm.process_sets import ProcessSet
from ._sparse import is_sparse
from ._tensors import is_variable, underlying
from ._tracing import outermost_graph

# The routes by which a variable's gradient may be reduced.
TAPE, OWN_CALL = "a DistributedGradientTape", "an allreduce of the script's own"
SUMMING_OPTIMIZER = "an optimizer with op=Sum"

_BACKWARD_SCOPES = ("gradient_tape", "gradients")  # Of `GradientTape`, and of `tf.gradients`.


class Origin(enum.Enum):
    """What a tensor came from."""

    BACKWARD = enum.auto()
    WRAPPER = enum.auto()  # A wrapped tape, or `compute_gradients` of a wrapped optimizer.
    OWN_CALL = enum.auto()
    UNKNOWN = enum.auto()


class Note(NamedTuple):
    """Of a variable: a wrapper has handed its gradient to the script."""

    process_set: ProcessSet | None  # None if the gradient stayed on its rank.
    graph: weakref.ref[Any] | None

    @property
    def is_of_this_graph(self) -> bool:
        return (self.graph and self.graph()) is outermost_graph()


def _values(gradient: Any) -> Any:
    return gradient.values if is_sparse(gradient) else gradient


def note_allreduce(source: Any, output: Any) -> None:
    _values(output)._ringfuse_origin = Origin.OWN_CALL
    if (variable := getattr(_values(source), "_ringfuse_gradient_of", None)) is not None:
        note_route(variable, OWN_CALL)


@functools.cache
def label_gradients() -> None:
    """From now on the gradients of plain tapes know their variables, for `note_allreduce`."""

    def label(tape: Any, target: Any, sources: Any, gradients: Any) -> None:
        for each, source in zip(tf.nest.flatten(gradients), tf.nest.flatten(sources)):
            if each is not None and is_variable(source):
                _values(each)._ringfuse_gradient_of = source

    patch_tapes()
    after_gradient.append(label)


def note_gradient(gradient: Any, variable: Any, process_set: ProcessSet | None) -> None:
    graph = outermost_graph()
    _values(gradient)._ringfuse_origin = Origin.WRAPPER
    underlying(variable)._ringfuse_note = Note(process_set, graph and weakref.ref(graph))


def take_note(variable: Any) -> Note | None:
    """One from another graph stays, since that graph may run again, untraced."""
    variable = underlying(variable)
    note: Note | None = getattr(variable, "_ringfuse_note", None)
    if note is None or (note.graph is not None and note.graph() is None):
        return None
    if note.is_of_this_graph:
        variable._ringfuse_note = None
    return note


def note_route(variable: Any, route: str) -> None:
    """Records it for good, since a traced function may run again at any time."""
    routes: set[str] = vars(underlying(variable)).setdefault("_ringfuse_routes", set())
    routes.add(route)
    if SUMMING_OPTIMIZER in routes and len(routes) > 1:
        raise ValueError(two_routes_message(variable.name, min(routes - {SUMMING_OPTIMIZER})))


def origin_of(gradient: Any) -> Origin | None:
    """If this very tensor is the result of a reduction."""
    return getattr(_values(gradient), "_ringfuse_origin", None)


def origins_of(gradient: Any) -> set[Origin]:
    """All that the gradient is computed from, apart from mere factors. Only a graph shows that."""
    gradient = _values(gradient)
    if not tf.is_symbolic_tensor(gradient):
        return {origin_of(gradient) or Origin.UNKNOWN}
    origins, unseen, seen = set(), [gradient], {gradient.ref()}
    while unseen:
        tensor = unseen.pop()
        terms = [each for each in tensor.op.inputs if _is_term(each, gradient)]
        if origin := origin_of(tensor):
            origins.add(origin)
        elif any(scope.startswith(_BACKWARD_SCOPES) for scope in tensor.op.name.split("/")):
            origins.add(Origin.BACKWARD)
        elif tensor.op.op_def.is_stateful or not terms:
            origins.add(Origin.UNKNOWN)
        else:
            unseen += [each for each in terms if each.ref() not in seen]
            seen.update(each.ref() for each in terms)
    return origins


def _is_term(tensor: Any, gradient: Any) -> bool:
    """Not an index, nor a factor such as a norm or a loss scale. Beside a scalar, all count."""
    if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return False
    if gradient.shape.num_elements() != 1:
        return bool(tensor.shape.num_elements() != 1)
    return bool(tensor.shape.rank != 0 or gradient.shape.rank == 0)
