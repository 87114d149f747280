"""Counts a process's steps, and saves what each is due to save. The frameworks feed it."""

from __future__ import annotations

import collections
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np

from ..._base.exiting import at_exit
from ..._base.spelling import nearest
from ..._comm.worker_rank import find_place
from ..._rules.modes import modes
from .._config import Config, from_runner
from .._format import Field
from .._selection import BUILT_IN, Form, Label
from .._tensors import copy_of, shape_of, statistics_of
from .step import Capture, Step
from .writer import Writer

_Method = TypeVar("_Method", bound=Callable[..., Any])
_OF_EVALUATION = re.compile(r"(?<![a-z])(val(?!ue)|eval|test)", re.IGNORECASE)
_NOTHING = frozenset[str]()


def say(message: str) -> None:
    """Not `warnings`, which a script may have turned into errors."""
    print(f"ringfuse debugger: {message}", file=sys.stderr, flush=True)


def guarded(method: _Method) -> _Method:
    """For what a framework calls: a fault turns `self.recorder` off, and training goes on."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.is_on:
            try:
                return method(self, *args, **kwargs)
            except Exception as error:
                self.recorder.give_up(error)
        return None

    return cast(_Method, call)


class Recorder:
    def __init__(self, config: Config) -> None:
        self.config, self.selection, self.recorder = config, config.selection, self
        self.is_on = not config.dry_run
        self.mode: modes | None = None  # As the script has set it.
        self.step: Step | None = None
        self.due = _NOTHING
        self.rank, self.workers, self.saves = 0, 1, True  # Known from the first record on.
        self.on_close: list[Callable[[], None]] = []
        self._counts = collections.Counter[modes]()
        self._has_passes = self._has_flushed_step = False
        self._declared: dict[str, frozenset[str]] = {}
        self._given: set[str] = set()  # By the script, in this step.
        self._said: set[str] = set()
        self._writer: Writer | None = None
        self._lock = threading.RLock()
        self._process = os.getpid()
        os.register_at_fork(after_in_child=self._leave_to_parent)
        self._cancel_at_exit = at_exit(self.close)

    def begin_step(self, phase: modes, mode: modes) -> None:
        """A framework's pass begins. It takes over a step that only the script has saved to."""
        with self._lock:
            step = self.step
            if step and not self._has_passes and self._counts[modes.GLOBAL] == 1:
                self._counts[mode] = 1  # The script saved something before it set a mode.
                if step.mode not in (mode, modes.GLOBAL):
                    self._counts[step.mode] = 0
                step.mode = mode
                self.due = self.selection.due(mode, 0) if self.saves else _NOTHING
            if not step or step.is_claimed or step.mode is not mode or self._has_flushed_step:
                step = self._open(mode, phase)
            step.phase, step.is_claimed, self._has_passes = phase, True, True

    def step_for(self, name: str) -> Step:
        """The step for a value of the script's. Without passes, a repeated name begins one."""
        with self._lock:
            step = self.step
            mode = self.mode or (step.mode if step else modes.GLOBAL)
            is_repeat = step and not step.is_claimed and name in self._given
            if not step or step.mode is not mode or self._has_flushed_step or is_repeat:
                step = self._open(mode, modes.TRAIN if mode is modes.GLOBAL else mode)
            self._given.add(name)
            return step

    def end_step(self) -> None:
        """Hands the step to the writer. The next step does that too."""
        with self._lock:
            if self.step and not self._has_flushed_step:
                self._has_flushed_step, self.due = True, _NOTHING
                if self.step.captures and self._writer:
                    self._writer.put(self.step)

    def include(self, collections: Iterable[str]) -> None:
        """From this step on."""
        with self._lock:
            self.selection.include(collections)
            if self.step and self.saves and self.is_on and not self._has_flushed_step:
                self.due = self.selection.due(self.step.mode, self.step.mode_step)

    def wants(self, label: Label) -> bool:
        return not self.due.isdisjoint(self.selection.homes_of(label))

    def save(self, label: Label, value: Any) -> None:
        """If the schedule has it in this step."""
        if due := self.due & self.selection.homes_of(label):
            self._capture(label, value, self.selection.form(due))

    def save_always(self, label: Label, value: Any, when: float | None = None) -> None:
        if self.saves:
            self._capture(label, value, Form(), when)

    def add_loss(self, name: str, value: Any) -> None:
        """To the history of every step's loss, which is kept whatever the schedule."""
        if self.saves and self.step and self._writer:
            phase = modes.EVAL if _is_of_evaluation(name) else self.step.phase
            self._writer.losses.append((name, phase.name, self.step.number, value))

    def note(self, **record: Any) -> None:
        self.start().put(record, at_once=True)

    def tell(self, message: str) -> None:
        """Once, on the first worker's stderr and in the run."""
        if message not in self._said and self.is_on:
            self._said.add(message)
            self.note(note=message)
            if self.rank == 0:
                say(message)

    def start(self) -> Writer:
        with self._lock:
            if self._writer is None:
                config, self._process = self.config, os.getpid()
                self.rank, self.workers = find_place()
                self.saves = self.rank == 0 or config.include_workers == "all"
                header: dict[str, Any] = {
                    "rank": self.rank,
                    "workers": self.workers,
                    "saves": self.saves,
                }
                patterns = {each.name: each.include_regex for each in self.selection.included()}
                header |= {"include_workers": config.include_workers, "collections": patterns}
                has_runner = (from_runner() or {}).get("LocalPath") == config.out_dir
                self._writer = Writer(config, header, not has_runner, self.give_up)
            return self._writer

    def give_up(self, error: Exception) -> None:
        if self.is_on:
            self.is_on, self.due = False, _NOTHING
            cause = error if isinstance(error, OSError) else repr(error)
            say(f"stopped saving to {self.config.out_dir}, and training goes on: {cause}")

    @guarded
    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        self._cancel_at_exit()
        while self.on_close:
            self.on_close.pop()()
        try:
            if self._writer and self._process == os.getpid():
                for name in self.selection.left_empty() if self.saves else ():
                    hint = nearest(name, BUILT_IN)
                    self.tell(f"the collection {name} has no pattern, and saved nothing{hint}")
                self.end_step()
                self._writer.close()
        except Exception as error:
            self.give_up(error)
        self.is_on, self._writer = False, None

    def _open(self, mode: modes, phase: modes) -> Step:
        writer = self._writer or self.start()
        self.end_step()
        counts = self._counts
        step = writer.latest = self.step = Step(counts[modes.GLOBAL], mode, counts[mode], phase)
        counts[modes.GLOBAL] = step.number + 1
        counts[mode] = step.mode_step + 1
        self._has_flushed_step = False
        self._given.clear()
        if self.saves:
            self.due = self.selection.due(mode, step.mode_step)
        return step

    def _capture(self, label: Label, value: Any, form: Form, when: float | None = None) -> None:
        name, step = label.name, self.step
        if step is None or self._has_flushed_step:
            return
        try:
            elements = copy_of(value) if form.raw else None
            statistics = statistics_of(value) if form.reductions else b""
            shape = shape_of(value if elements is None else elements)
        except Exception as error:  # Frameworks have many kinds of tensor, and of error.
            return self.tell(f"cannot save {name}: {error}")
        field = Field(name, "" if elements is None else elements.dtype.str, shape, form.reductions)
        step.captures[name] = Capture(field, statistics, elements, form.histogram, when)
        if (homes := self.selection.homes_of(label)) is not self._declared.get(name):
            self._declared[name] = homes
            everywhere = sorted(homes.union(label.homes))
            for each in everywhere:
                self.selection.collection(each).tensor_names.add(name)
            self.start().put({"tensor": name, "collections": everywhere, "role": label.role})

    def _leave_to_parent(self) -> None:
        if self._writer:
            self.is_on, self.due, self._lock = False, _NOTHING, threading.RLock()


@functools.lru_cache(1024)
def _is_of_evaluation(name: str) -> bool:
    return bool(_OF_EVALUATION.search(name))


def as_loss(value: Any) -> float | None:
    """The mean of a value from the script, if it has one."""
    try:
        return float(np.mean(copy_of(value), dtype=float))
    except Exception:  # Saving it says why.
        return None
