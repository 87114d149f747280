"""One process's part in a profile. The frameworks' hooks tell it which phase training is in."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from threading import get_ident
from typing import Any, TypeVar

from ... import _core
from ..._base.exiting import at_exit
from ..._base.threads import in_thread
from ..._comm.observers import BACKWARD, DATA, OPTIMIZER, OTHER
from ..._storage.store import is_local
from ..._storage.uploader import Upload
from .._config import LaunchSpec, host_name, say
from .journal import Journal
from .windows import Windows

_Result = TypeVar("_Result")


class Recorder:
    """It writes nothing before the process joins a job or takes a step: it may be a mere helper."""

    def __init__(self, spec: LaunchSpec) -> None:
        self._spec = spec
        self.about: dict[str, Any] = {"host": host_name(), "imports": 0, "joining": 0, "notes": []}
        self.windows = Windows(self.about, self.note)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        at_exit(self._close)

    def _reset(self) -> None:
        self.phase_timer = _core.PhaseTimer()
        self.is_on = self._spec.settings.is_on
        self.trainer = threading.main_thread().ident
        self.is_loading = self._has_failed = False
        self.step = -1
        self._next_turn: float = 0
        self._journal: Journal | None = None
        self._closing = threading.Event()
        self.about.pop("rank", None)
        self.windows.forget()

    def note(self, text: str) -> None:
        """Something that is not recorded, and why."""
        if text not in self.about["notes"]:
            self.about["notes"] = [*self.about["notes"], text]

    def follows_caller(self) -> bool:
        return self.is_on and not self.is_loading and get_ident() == self.trainer

    def enter(self, phase: int) -> None:
        if phase == BACKWARD:  # Other threads load data, or serve.
            self.trainer = get_ident()
        # As `follows_caller`. Between two passes the caches are cold, and each call costs.
        if self.is_on and not self.is_loading and get_ident() == self.trainer:
            step = self.phase_timer.enter(phase)
            if step != self.step:
                self.step = step
                if step >= self._next_turn:
                    self._turn()

    def end_call(self, *ends: tuple[int, float]) -> None:
        """For a whole step in one call: where its phases ended. The rest was the optimizer's."""
        if self.follows_caller():
            for phase, end in (*ends, (OPTIMIZER, time.monotonic())):
                self.phase_timer.record(phase, end)
            self.enter(OTHER)

    def load(self, name: str, fetch: Callable[..., _Result], *arguments: Any) -> _Result:
        if not self.follows_caller():
            return fetch(*arguments)
        self.enter(DATA)
        self.is_loading, began = True, time.monotonic()
        try:
            return fetch(*arguments)
        finally:
            self.is_loading = False
            if self.windows.on_load:
                self.windows.on_load(name, began)
            self.enter(OTHER)

    def attach(self, communicator: _core.Communicator, began: float) -> None:
        """`began` is when the process set out to join."""
        self.phase_timer.attach(communicator)
        if self._journal is None:
            self._count_imports()
            self.about["joining"] = time.monotonic() - began
            self.phase_timer.keep_spans(self.is_on)
            self._start()

    def _count_imports(self) -> None:
        if (hook := sys.modules.get("_ringfuse_capture")) and hook.ImportTime.is_measured:
            self.about["imports"] = hook.ImportTime.seconds
            hook.ImportTime.is_measured = self.step < 0

    def _turn(self) -> None:
        self._count_imports()
        if journal := self._journal or self._start():
            self._next_turn = math.inf
            if self._has_failed or not self._spec.settings.is_on:
                self.is_on = False  # Here, since only this thread can close its windows.
                self.windows.close()
            elif self.windows.turn(self.step, self._spec.settings, journal):
                self._next_turn = 0
            self.phase_timer.keep_spans(self.windows.are_open)

    def _start(self) -> Journal | None:
        try:
            run = self._spec.run
            self._upload = None if is_local(run) else Upload(run)
            folder = Path(self._upload.folder if self._upload else run)
            journal = Journal(folder, self.phase_timer, self.about)
        except OSError as error:
            self.is_on = False
            self._give_up(error)
            return None
        journal.add_starting()
        self._journal = journal
        self._writer = in_thread(self._keep_writing, journal)
        return journal

    def _keep_writing(self, journal: Journal) -> None:
        began, is_last = time.monotonic(), False
        while not is_last:
            is_last = self._closing.wait(min(2, max(0.5, (time.monotonic() - began) / 3)))
            if self._has_failed:  # The engine still reports, and that must not pile up.
                self.phase_timer.take_steps()
                continue
            try:
                if self._spec.refresh():
                    self._next_turn = 0
                    if self._spec.settings.is_on:
                        self.is_on = True
                journal.flush(self._spec.settings, is_last)
                if self.step < 0 and journal.has_many_spans:
                    self.phase_timer.keep_spans(False)
            except Exception as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._has_failed, self._next_turn = True, 0
        self.phase_timer.keep_spans(False)
        say(f"this rank is no longer profiled, and training goes on: {error}")

    def _close(self) -> None:
        if self._journal and not self._closing.is_set():
            self.phase_timer.stop()
            self.is_on = False
            self.windows.close()
            self._closing.set()
            self._writer.join()
            if self._upload:
                self._upload.finish(None)
