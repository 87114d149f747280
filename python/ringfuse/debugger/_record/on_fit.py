"""Feeds a run from Keras's `fit`, `evaluate` and `predict`, on any back end."""

from __future__ import annotations

import functools
import numbers
import weakref
from collections.abc import Mapping
from typing import Any

from ..._capture.patching import wrap
from ..._rules.modes import modes
from .._selection import Label
from . import sessions
from .keras_names import distinct, variable_name, weights_of
from .recorder import Recorder, guarded
from .sessions import Session

Logs = Mapping[str, Any]

_traced = weakref.WeakKeyDictionary[Any, "weakref.ref[Session]"]()


def _label(name: str) -> Label:
    return Label(name, ("losses" if "loss" in name else "metrics",))


class _Fit:
    """Each batch is a step."""

    def __init__(self, session: Session) -> None:
        self.recorder: Recorder = session.recorder
        self._session = session
        self._is_mean = True  # Whether the logs have the running mean of the loss, as Keras's do.
        self._earlier = 0, 0.0  # The number of batches so far, and the sum of their losses.

    @guarded
    def begin(self, model: Any, phase: modes) -> None:
        recorder, session = self.recorder, self._session
        if session in sessions.running:  # The tapes inside feed the newest.
            sessions.running.sort(key=lambda each: each is session)
        if phase is not modes.TRAIN:
            return
        if (backend := _backend_of(model)) != "tensorflow":
            if any(each.name == "gradients" for each in recorder.selection.included()):
                recorder.tell(f"gradients are not saved from Keras's {backend} back end")
        elif (earlier := _traced.get(model)) is None or earlier() is not session:
            _traced[model] = weakref.ref(session)
            model.make_train_function(force=True)  # An earlier trace saves nothing to this run.

    @guarded
    def begin_batch(self, model: Any, batch: int, phase: modes) -> None:
        recorder, watch = self.recorder, self._session.watch
        recorder.mode, self._session.is_fitting = phase, True
        recorder.begin_step(phase, phase)
        if batch == 0:
            self._earlier = 0, 0.0
        if _backend_of(model) == "jax":
            return recorder.tell(
                "weights are not saved from Keras's jax back end, which hides them"
            )
        if phase is modes.TRAIN:
            watch.weights = functools.partial(_trained, weakref.ref(model))
            if watch.begin_training_step():
                watch.compare(watch.weights())
        if recorder.due - {"losses", "metrics", "sm_metrics"}:
            for label, variable in weights_of(model):
                recorder.save(label, variable)
        if phase is modes.TRAIN and recorder.due & {"optimizer_variables", "all"}:
            state = model.optimizer.variables
            state = state() if callable(state) else state
            for name, variable in zip(distinct(map(variable_name, state)), state):
                recorder.save(Label(name, ("optimizer_variables",)), variable)
        return None

    @guarded
    def end_batch(self, model: Any, batch: int, logs: Logs | None) -> None:
        self._session.is_fitting, recorder = False, self.recorder
        if logs and recorder.due:
            for name, value in logs.items():
                recorder.save(_label(name), value)
        if logs and recorder.saves and isinstance(loss := logs.get("loss"), numbers.Real):
            count, total = self._earlier
            if count == 1:
                trackers = [each for each in model.metrics if each.name == "loss"]
                self._is_mean = any(float(each.result()) == loss for each in trackers)
            self._earlier = batch + 1, (batch + 1) * float(loss)
            is_mean = self._is_mean and batch >= count
            own = (self._earlier[1] - total) / (batch + 1 - count) if is_mean else float(loss)
            recorder.add_loss("loss", own)

    @guarded
    def end_epoch(self, logs: Logs | None) -> None:
        for name, value in (logs or {}).items():
            if name.startswith("val_"):
                self.recorder.save_always(_label(name), value)

    @guarded
    def end(self) -> None:
        self.recorder.end_step()


def _backend_of(model: Any) -> str:
    for kind in type(model).__mro__:
        if kind.__module__.startswith("keras.src.backend."):
            return str(kind.__module__.split(".")[3])
    return "tensorflow"


def _trained(reference: weakref.ref[Any]) -> list[tuple[str, Any]]:
    pairs = weights_of(model) if (model := reference()) is not None else []
    return [(label.name, variable) for label, variable in pairs if not label.role]


class FitCallback:
    """The methods of a Keras callback. The class that adds Keras's base calls `_follow`."""

    model: Any

    def _follow(self, session: Session) -> None:
        self._fit, self._is_training = _Fit(session), False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._is_training = True
        self._fit.begin(self.model, modes.TRAIN)

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._fit.begin(self.model, modes.EVAL)

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        self._fit.begin(self.model, modes.PREDICT)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._fit.begin_batch(self.model, batch, modes.TRAIN)

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._fit.begin_batch(self.model, batch, modes.EVAL)

    def on_predict_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._fit.begin_batch(self.model, batch, modes.PREDICT)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._fit.end_batch(self.model, batch, logs)

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._fit.end_batch(self.model, batch, logs)

    def on_predict_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._fit.end_batch(self.model, batch, None)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._fit.end_epoch(logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._is_training = False
        self._fit.end()

    def on_test_end(self, logs: Logs | None = None) -> None:
        if not self._is_training:  # The epoch's end is yet to add its figures.
            self._fit.end()

    on_predict_end = on_test_end


def add_to_every_fit(keras: Any) -> None:
    class Debugger(FitCallback, keras.callbacks.Callback):  # type: ignore[misc]
        pass

    def with_ours(
        original: Any, self: Any, callbacks: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        given = (
            list(callbacks)
            if isinstance(callbacks, (list, tuple))
            else [callbacks] * bool(callbacks)
        )
        session = sessions.newest()
        if session and not any(isinstance(each, FitCallback) for each in given):
            (ours := Debugger())._follow(session)
            callbacks = [*given, ours]
        original(self, callbacks, *args, **kwargs)

    wrap(keras.callbacks.CallbackList, "__init__", with_ours)
