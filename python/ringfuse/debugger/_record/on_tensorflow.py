"""Feeds a run from TensorFlow's tapes, and from Keras's layers and losses, in graphs too.

In a graph a step costs one call into Python. It says whether more is due, and only then does a
branch read the tensors.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..._capture.graphs import is_first_replica, why_no_callback
from ..._capture.patching import wrap
from ..._capture.tapes import after_gradient, identity_of, on_enter, patch_tapes, thread
from ..._rules.modes import modes
from .._selection import Label
from . import sessions
from .keras_names import distinct, gradient_name, variable_name, weight_label
from .recorder import guarded
from .sessions import Session

_MARK = "_ringfuse_begins_step"


class _Context(threading.local):
    """What the calling thread is in the middle of."""

    def __init__(self) -> None:
        self.layers = 0
        self.tensors: dict[Label, Any] = {}  # Since the outermost tape or layer began.
        self.has_image = False
        self.unscaled: Any = None

    def begin_pass(self) -> None:
        self.tensors, self.has_image, self.unscaled = {}, False, None


_context = _Context()


def feed_of(session: Session) -> TensorFlowFeed:
    if TensorFlowFeed not in session.feeds:
        session.feeds[TensorFlowFeed] = TensorFlowFeed(session)
    feed: TensorFlowFeed = session.feeds[TensorFlowFeed]
    return feed


def _active() -> TensorFlowFeed | None:
    session = sessions.newest()
    is_ours = session and (session.is_automatic or TensorFlowFeed in session.feeds)
    return feed_of(session) if session and is_ours and session.recorder.is_on else None


def _is_variable(source: Any) -> bool:
    return isinstance(source, tf.Variable) or hasattr(source, "path")


def _is_at_hand(tensor: Any) -> bool:
    """A tensor of an inner function or loop is out of reach."""
    return not tf.is_symbolic_tensor(tensor) or tensor.graph is tf.compat.v1.get_default_graph()


class TensorFlowFeed:
    def __init__(self, session: Session) -> None:
        self.recorder, self._session, self._watch = session.recorder, session, session.watch
        self._watch.name_gradient = gradient_name
        self._step: object = None
        self._done: set[int] = set()  # The losses that this step has had.
        self._numbers: dict[modes, dict[int, int]] = {modes.TRAIN: {}, modes.EVAL: {}}
        self._compares = False

    def can_call_back(self) -> bool:
        """Whether this replica records, and its graph can call Python in this process."""
        if not (why := why_no_callback()):
            return is_first_replica()
        self.recorder.tell(f"gradients, activations and a loop's own losses are not saved {why}")
        return False

    @guarded
    def call_in_turn(self, function: Callable[..., None], *tensors: Any) -> None:
        """Now, or in a graph whenever it runs."""
        if tf.executing_eagerly():
            function(*tensors)
        elif self.can_call_back():
            tf.py_function(function, tensors, [])

    @guarded
    def begin_step(self, phase: modes = modes.TRAIN) -> None:
        recorder = self.recorder
        if not self._session.is_fitting:
            if phase is modes.TRAIN and recorder.mode:
                recorder.mode = phase
            recorder.begin_step(phase, phase)
            self._step, self._done = recorder.step, set()
            self._compares = phase is modes.TRAIN and self._watch.begin_training_step()

    def keep(self, label: Label, tensor: Any) -> None:
        if tf.is_tensor(tensor) and self.recorder.selection.homes_of(label):
            _context.tensors[label] = tensor

    @guarded
    def on_layer(self, layer: Any, inputs: Any, outputs: Any) -> None:
        inputs, outputs = (next(iter(tf.nest.flatten(each)), None) for each in (inputs, outputs))
        kind = type(layer).__name__
        activation = getattr(getattr(layer, "activation", None), "__name__", kind.lower())
        is_known = activation in ("relu", "tanh", "sigmoid") and not hasattr(layer, "cell")
        role = f"{activation}_input" if is_known and not layer.weights else ""
        if kind == "Embedding":
            role = "embedding_input"
        elif kind.endswith("Conv2D") and not _context.has_image:
            role, _context.has_image = "image_input", True
        self.keep(Label(f"{layer.name}/inputs", ("layers",), role), inputs)
        role = f"{activation}_output" if is_known else ""
        self.keep(Label(f"{layer.name}/outputs", ("layers",), role), outputs)
        if not _context.layers:
            self.keep(Label("model_input", ("inputs",)), inputs)

    @guarded
    def on_loss(self, function: Any, labels: Any, predictions: Any, loss: Any) -> None:
        self.keep(Label("labels", ("outputs",), "labels"), labels)
        self.keep(Label("predictions", ("outputs",), "predictions"), predictions)
        if not thread.tapes and isinstance(loss, tf.Tensor) and self.can_call_back():
            self._record(modes.EVAL, id(type(function)), loss, [])

    @guarded
    def on_gradients(self, target: Any, sources: Any, gradients: Any) -> None:
        pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients))
        found = [pair for pair in pairs if _is_variable(pair[0]) and pair[1] is not None]
        if not found or not self.can_call_back():
            return
        variables = [variable for variable, _ in found]
        for name, (_, gradient) in zip(distinct(map(gradient_name, variables)), found):
            self.keep(Label(name, ("gradients",)), gradient)
        if _context.unscaled is not None:
            target = _context.unscaled
            self._watch.note_loss_scaler()
        self._record(modes.TRAIN, id(variables[0]), tf.nest.flatten(target)[0], variables)

    def _record(self, phase: modes, key: int, loss: Any, variables: Sequence[Any]) -> None:
        """`key` tells apart the losses of one step, such as a generator's and a critic's."""
        kept = {label: each for label, each in _context.tensors.items() if _is_at_hand(each)}
        _context.tensors = {}
        names = [f"weights/{name}" for name in distinct(map(variable_name, variables))]
        labels = [*map(weight_label, names), *kept]
        if variables and not self._session.is_fitting:
            references = list(map(weakref.ref, variables))
            self._watch.weights = lambda: [
                (n, v) for n, r in zip(names, references) if (v := r()) is not None
            ]

        def is_due(value: Any) -> Any:
            return np.bool_(self._on_pass(phase, key, value, labels))

        def save(*values: Any) -> None:
            self._save(labels, values, len(variables))

        if tf.executing_eagerly():
            if is_due(loss.numpy()):
                save(*variables, *kept.values())
        elif kept or not self._session.is_fitting:  # Keras's callback has the loss and the weights.

            def branch() -> Any:
                tf.py_function(
                    save, list(map(tf.convert_to_tensor, (*variables, *kept.values()))), []
                )
                return True

            due = tf.numpy_function(is_due, [loss], tf.bool)
            if labels:
                due.set_shape([])
                tf.cond(due, branch, lambda: False)

    @guarded
    def _on_pass(self, phase: modes, key: int, loss: Any, labels: list[Label]) -> bool:
        recorder = self.recorder
        if not self._session.is_fitting:
            step = recorder.step
            if not step or step is not self._step or step.phase is not phase or key in self._done:
                self.begin_step(phase)
            self._done.add(key)
            number = self._numbers[phase].setdefault(key, len(self._numbers[phase]))
            name = f"loss_{number}" if number else "loss"
            recorder.add_loss(name, float(loss.mean() if loss.ndim else loss))
            if recorder.due:
                recorder.save(Label(name, ("losses",)), loss)
        return self._compares or (bool(recorder.due) and any(map(recorder.wants, labels)))

    @guarded
    def _save(self, labels: list[Label], values: Sequence[Any], weights: int) -> None:
        pairs = list(zip(labels, values))
        if self._compares and weights:
            self._watch.compare((label.name, value) for label, value in pairs[:weights])
        for label, value in pairs[weights if self._session.is_fitting else 0 :]:
            self.recorder.save(label, value)


def mark(tape: Any) -> None:
    """Entering this tape begins a step. With others, that happens at `gradient`."""
    vars(tape)[_MARK] = True


def _on_enter(tape: Any) -> None:
    if not thread.tapes and not thread.gradients:
        _context.begin_pass()
        if _MARK in vars(tape) and (feed := _active()):
            feed.call_in_turn(feed.begin_step)


def _after_gradient(tape: Any, target: Any, sources: Any, gradients: Any) -> None:
    recording = set(thread.tapes)
    is_nested = thread.gradients or recording - {identity_of(tape)}
    if not is_nested and (feed := _active()):
        with tape.stop_recording() if recording else contextlib.nullcontext():
            feed.on_gradients(target, sources, gradients)


def _call_layer(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (_context.layers or thread.tapes):
        _context.begin_pass()
    _context.layers += 1
    try:
        outputs = original(layer, *args, **kwargs)
    finally:
        _context.layers -= 1
    if not thread.gradients and (feed := _active()):
        feed.on_layer(layer, args[:1] or kwargs.get("inputs"), outputs)
    return outputs


def _call_loss(
    original: Any, function: Any, /, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any
) -> Any:
    _context.layers += 1
    try:
        loss = original(function, y_true, y_pred, *args, **kwargs)
    finally:
        _context.layers -= 1
    # Inside a layer it is part of the model, which may be on its way into a SavedModel.
    if not (_context.layers or thread.gradients) and (feed := _active()):
        feed.on_loss(function, y_true, y_pred, loss)
    return loss


def _scale_loss(original: Any, optimizer: Any, loss: Any) -> Any:
    _context.unscaled = loss
    return original(optimizer, loss)


@functools.cache
def watch_tapes() -> None:
    patch_tapes()
    on_enter.append(_on_enter)
    after_gradient.append(_after_gradient)


@functools.cache
def watch_keras(layer: type, loss: type, scaler: type) -> None:
    wrap(layer, "__call__", _call_layer)
    wrap(loss, "__call__", _call_loss)
    for kind in (scaler, *scaler.__subclasses__()):
        for name in vars(kind).keys() & {"scale_loss", "get_scaled_loss"}:
            wrap(kind, name, _scale_loss)


def watch(keras: Any) -> None:
    watch_tapes()
    watch_keras(keras.layers.Layer, keras.losses.Loss, keras.mixed_precision.LossScaleOptimizer)
