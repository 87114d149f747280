"""Finds the phases of TensorFlow's steps, eager or in a `tf.function`.

A graph reads the clock at three places, and tells the phase timer in one call into Python.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.profiler import profiler_v2

from ..._capture import tapes
from ..._capture.graphs import is_first_replica, unorder, why_no_callback
from ..._capture.patching import wrap
from ..._comm.observers import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER
from .._config import OPERATORS
from .._events import Event, event
from .recorder import Recorder

_FETCHES = ("IteratorGetNext", "IteratorGetNextAsOptional", "IteratorGetNextSync")
# How a graph's operators and eager ones are named, among the runtime's own events.
_OPERATOR = re.compile(r"(?:[^:]+:|EagerLocalExecute: )(_?[A-Z]\w*)")
_FIRST_ROW = 1000


@contextlib.contextmanager
def _trace(folder: Path, operators: list[Event]) -> Iterator[None]:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    began = time.time()
    tf.profiler.experimental.start(str(folder))
    yield
    tf.profiler.experimental.stop()
    for path in folder.rglob("*.xplane.pb"):
        planes = XSpace.FromString(path.read_bytes()).planes
        for plane in planes:
            for stat in plane.stats:
                if plane.stat_metadata[stat.metadata_id].name == "profile_start_time":
                    began = stat.uint64_value / 1e9
        for plane in planes:
            operators += _operators_in(plane, began)


def _operators_in(plane: Any, began: float) -> Iterator[Event]:
    device = "GPU" if plane.name.startswith("/device:GPU") else "CPU"
    for row, line in enumerate(plane.lines, _FIRST_ROW * (1 + plane.id % _FIRST_ROW)):
        for each in line.events:
            name = plane.event_metadata[each.metadata_id].name
            if (match := _OPERATOR.fullmatch(name)) or device == "GPU":
                begin = began + line.timestamp_ns / 1e9 + each.offset_ps / 1e12
                times = begin, begin + each.duration_ps / 1e12
                yield event(match[1] if match else name, "operator", row, *times, device=device)


def _clock_after(tensors: Any) -> Any:
    graph = tf.compat.v1.get_default_graph()
    flat = tf.nest.flatten(tensors, expand_composites=True)
    own = [each for each in flat if tf.is_symbolic_tensor(each) and each.graph is graph]
    with tf.control_dependencies(own):
        unorder((now := tf.timestamp()).op)
    return now


class _Thread(threading.local):
    calls = models = 0  # How deep in each it is.
    tape: int | None = None  # The outermost that records eagerly.


class Steps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._thread = recorder, _Thread()
        self._trains = weakref.WeakKeyDictionary[Any, bool]()  # The functions that are steps.
        self._reporting = weakref.WeakSet[Any]()  # Those whose graphs call into Python.
        self._traced: bool | None = None  # Whether the call being traced trains, or has a model.
        self._reports = 0  # Of the running call.
        self._model: int | None = None

    def _enter(self, phase: int) -> None:
        self._recorder.windows.framework = "tensorflow", _trace
        self._recorder.enter(phase)

    def is_eager(self) -> bool:
        return not (self._thread.calls or tapes.thread.gradients) and bool(tf.executing_eagerly())

    def call(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder, thread = self._recorder, self._thread
        is_inner = thread.tape or thread.models or tf.config.functions_run_eagerly()
        if is_inner or not self.is_eager() or not recorder.follows_caller():
            if function in self._trains and not tf.executing_eagerly():  # It is not traced again.
                self._traced = self._traced or self._trains[function]
                if function in self._reporting and why_no_callback():
                    function = function._clone(None)  # One with no graphs yet.
            return original(function, *args, **kwargs)
        if function in self._trains:
            self._enter(DATA)
        self._traced, self._reports, began = None, 0, time.monotonic()
        thread.calls += 1
        try:
            return original(function, *args, **kwargs)
        finally:
            thread.calls -= 1
            if self._traced is not None:
                self._trains[function] = self._traced
                if self._reports:
                    self._reporting.add(function)
            if (trains := self._trains.get(function)) is not None:
                self._end_call(trains, began)

    def _end_call(self, trains: bool, began: float) -> None:
        phase_timer, now = self._recorder.phase_timer, time.monotonic()
        if not self._reports:
            if self._traced is not None:
                phase_timer.record(OTHER, began)
            phase_timer.record(FORWARD, now)
        if trains:
            phase_timer.record(OPTIMIZER, now)
        phase_timer.finish()
        self._enter(OTHER)

    def _report(self, *stamps: Any) -> bool:
        """It runs on one of TensorFlow's threads."""
        if self._recorder.is_on:
            phase_timer, epoch = self._recorder.phase_timer, time.time() - time.monotonic()
            fetched, forward, backward = (float(stamp) - epoch for stamp in stamps)
            if self._traced is not None and not self._reports:
                phase_timer.record(OTHER, fetched)  # Tracing.
            phase_timer.record(OPTIMIZER if self._reports else DATA, fetched)
            phase_timer.record(FORWARD, forward)
            phase_timer.record(BACKWARD, backward)
            self._reports += 1
        return True

    def on_enter_tape(self, tape: Any) -> None:
        if self.is_eager() and not self._thread.tape:
            self._enter(FORWARD)
            self._thread.tape = tapes.identity_of(tape)

    def on_exit_tape(self, tape: Any) -> None:
        if self._thread.tape == tapes.identity_of(tape):
            self._thread.tape = None

    def _is_outermost(self, tape: Any) -> bool:
        return not tapes.thread.gradients and self._thread.tape in (None, tapes.identity_of(tape))

    def before_gradient(self, tape: Any) -> None:
        if self._is_outermost(tape) and self.is_eager():
            self._enter(BACKWARD)

    def after_gradient(self, tape: Any, target: Any, sources: Any, gradients: Any) -> None:
        if self._is_outermost(tape) and self.is_eager():
            self._enter(OTHER)
        elif self._is_outermost(tape) and not tf.executing_eagerly():
            self._mark_graph(target, gradients)

    def _mark_graph(self, target: Any, gradients: Any) -> None:
        self._traced = True
        if why := why_no_callback():
            self._recorder.note(f"a step's phases all count as forward {why}")
        # Outside a call, the graph may be on its way into a SavedModel.
        elif self._recorder.is_on and self._is_called() and is_first_replica():
            graph = tf.compat.v1.get_default_graph()
            fetches = [node.outputs for node in graph.get_operations() if node.type in _FETCHES]
            inputs = [each for each in graph.inputs if each.dtype != tf.resource]
            with tf.name_scope("ringfuse_profiler"), tf.device("/CPU:0"):
                stamps = list(map(_clock_after, ([inputs, fetches], target, gradients)))
                unorder(tf.numpy_function(self._report, stamps, tf.bool).op)

    def _is_called(self) -> bool:
        # A strategy traces each replica on a thread of its own.
        return bool(self._thread.calls or tf.distribute.has_strategy())

    def call_model(self, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        is_symbolic = any("KerasTensor" in type(each).__name__ for each in tf.nest.flatten(args))
        if not tf.executing_eagerly():
            self._traced = self._traced or False
        elif self.is_eager() and not (thread.tape or thread.models or is_symbolic):
            if self._model == id(model):  # An evaluation's next batch.
                self._recorder.phase_timer.finish()
            self._model = id(model)
            self._enter(FORWARD)
        thread.models += 1
        try:
            return original(model, *args, **kwargs)
        finally:
            thread.models -= 1

    def fetch(self, original: Any, iterator: Any) -> Any:
        if not self.is_eager() or self._thread.tape:
            return original(iterator)
        self._recorder.windows.framework = "tensorflow", _trace
        return self._recorder.load("Iterator::GetNext", original, iterator)


@functools.cache
def watch(recorder: Recorder) -> Steps:
    steps = Steps(recorder)
    wrap(tf.__internal__.function.Function, "__call__", steps.call)
    tapes.patch_tapes()
    tapes.on_enter.append(steps.on_enter_tape)
    tapes.on_exit.append(steps.on_exit_tape)
    tapes.before_gradient.append(steps.before_gradient)
    tapes.after_gradient.append(steps.after_gradient)
    for kind in tf.data.Iterator.__subclasses__():
        for name in ("__next__", "get_next", "get_next_as_optional"):
            wrap(kind, name, steps.fetch)
    for module in (tf.profiler.experimental, profiler_v2):
        wrap(module, "start", functools.partial(recorder.windows.give_way, OPERATORS))
    return steps
