"""Reads a run: a finished one, a killed one, or one that is still training."""

from __future__ import annotations

import bisect
import contextlib
import enum
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray

from .._base.spelling import nearest
from .._base.values import checked_patterns
from .._rules.modes import modes as _modes
from .._storage.runs import location
from ._reader import Record, Run, Saved, Worker
from ._record import sessions
from ._record.recorder import say
from ._settings import NORMS, OPERATIONS, Collection, checked_mode, checked_reduction
from .exceptions import (
    InvalidWorker,
    MissingCollectionFiles,
    NoMoreData,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)

__all__ = ["StepState", "Tensor", "Trial", "create_trial"]

_GLOBAL = _modes.GLOBAL
_SECONDS_BETWEEN_LOOKS = 0.5
_LOOKS_FOR_PEERS = 20


class StepState(enum.Enum):
    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


def create_trial(
    path: str | os.PathLike[str],
    name: str | None = None,
    profiler: bool = False,
    output_dir: str | None = None,
    range_steps: tuple[int | None, int | None] | None = None,
    **ignored: Any,
) -> Trial:
    """Waits until the run has begun. `range_steps` is a first global step, and an end."""
    trial, looks, looks_for_peers = Trial(path, name, range_steps), 0, 0
    while True:
        run = trial._refreshed(at_once=True)
        looks_for_peers += bool(run.workers)
        # Peers that were killed before their first step never write.
        if run.workers and (trial._has_all_workers() or looks_for_peers > _LOOKS_FOR_PEERS):
            return trial
        if run.has_ended:
            raise MissingCollectionFiles(f"the run in {trial.path} ended before it saved anything")
        if (looks := looks + 1) == _LOOKS_FOR_PEERS and not run.workers:
            say(f"waiting for a run to begin in {trial.path}")
        time.sleep(_SECONDS_BETWEEN_LOOKS)


class Trial:
    """Step numbers belong to the `mode` of the call. Calls see what training has added since."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        range_steps: tuple[int | None, int | None] | None = None,
    ) -> None:
        self.path = location("the trial's path", path)
        self.name = name or self.path.rpartition("/")[2]
        start, end = range_steps or (None, None)
        self._run = Run(self.path, range(start or 0, 1 << 63 if end is None else end))
        self._is_still = False

    @property
    def loaded_all_steps(self) -> bool:
        return self._refreshed().has_ended

    def workers(self) -> list[str]:
        return [worker.name for worker in self._refreshed().savers()]

    def modes(self) -> list[_modes]:
        savers = self._refreshed().savers()
        return [m for m in _modes if m is not _GLOBAL and any(w.by_step[m] for w in savers)]

    def steps(self, mode: _modes = _GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        self._refreshed()
        return self._steps(mode, show_incomplete_steps)

    def mode(self, global_step: int) -> _modes:
        return self._records(global_step, _GLOBAL)[0][1].mode

    def mode_step(self, global_step: int) -> int:
        return self._records(global_step, _GLOBAL)[0][1].mode_step

    def global_step(self, mode: _modes, mode_step: int) -> int:
        return self._records(mode_step, mode)[0][1].step

    def has_passed_step(self, step: int, mode: _modes = _GLOBAL) -> StepState:
        run = self._refreshed()
        if step > self._last_complete(mode) and not run.has_ended:
            return StepState.NOT_YET_AVAILABLE
        is_saved = any(step in worker.by_step[mode] for worker in run.savers())
        return StepState.AVAILABLE if is_saved else StepState.UNAVAILABLE

    def wait_for_steps(self, required_steps: Iterable[int], mode: _modes = _GLOBAL) -> None:
        for step in required_steps:
            while (state := self.has_passed_step(step, mode)) is StepState.NOT_YET_AVAILABLE:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                self._run.refresh()
            if state is StepState.UNAVAILABLE:
                if step > self._last_complete(mode):
                    raise NoMoreData(f"the run ended without saving {mode.name} step {step}")
                raise StepUnavailable(f"{mode.name} step {step} was not saved")

    def collections(self) -> dict[str, Collection]:
        found: dict[str, Collection] = {}
        for worker in self._refreshed().savers():
            for name, patterns in worker.header["collections"].items():
                found.setdefault(name, Collection(name)).include_regex = patterns
            for tensor, described in worker.tensors.items():
                for name in described["collections"]:
                    if name not in found:
                        found[name] = Collection(name)
                    found[name].tensor_names.add(tensor)
        return found

    def collection(self, name: str) -> Collection:
        if name not in (found := self.collections()):
            raise KeyError(f"the run has no collection {name}{nearest(name, found)}")
        return found[name]

    def tensor_names(
        self,
        *,
        step: int | None = None,
        mode: _modes = _GLOBAL,
        regex: str | Iterable[str] | None = None,
        collection: str | Collection | None = None,
    ) -> list[str]:
        if regex is not None and collection is not None:
            raise ValueError("give regex or collection, not both")
        savers, checked = self._refreshed().savers(), checked_mode(mode)
        if step is None:
            layouts = {layout for worker in savers for layout in worker.layouts[checked]}
        else:
            layouts = {r.layout for worker in savers if (r := worker.by_step[checked].get(step))}
        names = {name for layout in layouts for name in layout.places}
        if collection is not None:
            found = self.collections().get(getattr(collection, "name", str(collection)))
            names &= found.tensor_names if found else set()
        if regex is not None:
            patterns = checked_patterns(regex)
            names = {name for name in names if any(re.search(p, name) for p in patterns)}
        return sorted(names)

    def has_tensor(self, name: str) -> bool:
        savers = self._refreshed().savers()
        return any(name in layout.places for each in savers for layout in each.layouts[_GLOBAL])

    def tensor(self, name: str) -> Tensor:
        if not self.has_tensor(name):
            raise TensorUnavailable(f"no step has {name}{nearest(name, self.tensor_names())}")
        return Tensor(self, name)

    def _refreshed(self, at_once: bool = False) -> Run:
        if not self._is_still:
            for session in sessions.running:  # A notebook reads what it has just trained.
                if session.recorder.config.out_dir == self.path:
                    session.recorder.flush()
                    at_once = True
            self._run.refresh(at_once)
        return self._run

    @contextlib.contextmanager
    def _still(self) -> Iterator[None]:
        earlier, self._is_still = self._is_still, True
        try:
            yield
        finally:
            self._is_still = earlier

    def _has_all_workers(self) -> bool:
        """All that save, that is. Either the first alone does, or all do."""
        run = self._run
        is_alone = any(each.header["include_workers"] == "one" for each in run.savers())
        return run.has_ended or is_alone or len(run.savers()) == run.size

    def _last_complete(self, mode: _modes) -> int:
        """Workers write in order, so all have passed the earliest of their last steps."""
        lasts = [next(reversed(w.by_step[checked_mode(mode)]), -1) for w in self._run.savers()]
        if not lasts or not self._has_all_workers():
            return -1
        return max(lasts) if self._run.has_ended else min(lasts)

    def _steps(self, mode: _modes, with_incomplete: bool, tensor: str | None = None) -> list[int]:
        last = self._last_complete(mode)
        found = {
            step
            for worker in self._run.savers()
            for step, record in worker.by_step[mode].items()
            if (with_incomplete or step <= last) and (not tensor or tensor in record.layout.places)
        }
        return sorted(found)

    def _records(self, step: int, mode: _modes) -> list[tuple[Worker, Record]]:
        def look() -> list[tuple[Worker, Record]]:
            savers = self._run.savers()
            return [(w, r) for w in savers if (r := w.by_step[checked_mode(mode)].get(step))]

        if len(found := look()) < max(1, len(self._run.savers())):
            state, found = self.has_passed_step(step, mode), look()
            if not found and state is StepState.NOT_YET_AVAILABLE:
                raise StepNotYetAvailable(f"{mode.name} step {step} has not been saved yet")
            if not found:
                raise StepUnavailable(f"{mode.name} step {step} was not saved")
        return found


class Tensor:
    """Without a `worker`, values are those of the first one that has them."""

    def __init__(self, trial: Trial, name: str) -> None:
        self._trial, self.name = trial, name

    def steps(self, mode: _modes = _GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        self._trial._refreshed()
        return self._trial._steps(mode, show_incomplete_steps, self.name)

    def prev_steps(self, step: int, n: int | None = None, mode: _modes = _GLOBAL) -> list[int]:
        """The last `n` saved steps, up to and with `step`."""
        end = bisect.bisect_right(steps := self.steps(mode), step)
        return steps[0 if n is None else max(0, end - n) : end]

    def workers(self, step_num: int, mode: _modes = _GLOBAL) -> list[str]:
        records = self._trial._records(step_num, mode)
        return [worker.name for worker, record in records if self.name in record.layout.places]

    def shape(
        self, step_num: int, mode: _modes = _GLOBAL, worker: str | None = None
    ) -> tuple[int, ...]:
        return self._saved(step_num, mode, worker).shape

    def value(
        self, step_num: int, mode: _modes = _GLOBAL, worker: str | None = None
    ) -> NDArray[Any]:
        if not (saved := self._saved(step_num, mode, worker)).is_raw:
            kept = "reductions; see reduction_value" if saved.field.reductions else "shape"
            raise TensorUnavailableForStep(f"step {step_num} has of {self.name} only its {kept}")
        return saved.value()

    def values(self, mode: _modes = _GLOBAL, worker: str | None = None) -> dict[int, NDArray[Any]]:
        steps = self.steps(mode)
        with self._trial._still():
            if worker in self._trial.workers():
                steps = [step for step in steps if worker in self.workers(step, mode)]
            return {step: self.value(step, mode, worker) for step in steps}

    def reduction_value(
        self,
        step_num: int,
        reduction_name: str,
        mode: _modes = _GLOBAL,
        worker: str | None = None,
        abs: bool = False,
    ) -> float:
        """Any reduction, whichever were asked for. Norms are of all elements as one vector."""
        name = checked_reduction(reduction_name)
        if (statistics := self._saved(step_num, mode, worker).statistics()) is None:
            raise TensorUnavailableForStep(f"step {step_num} has of {self.name} only its shape")
        return statistics.reduction(name, abs)

    def reduction_values(
        self, step_num: int, mode: _modes = _GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], float]:
        """By name and `abs`: those that were asked for, or else all."""
        saved = self._saved(step_num, mode, worker)
        if (statistics := saved.statistics()) is None:
            return {}
        every = [prefix + name for prefix in ("", "abs_") for name in (*OPERATIONS, *NORMS)]
        names = saved.field.reductions or every
        keys = [(name.removeprefix("abs_"), name.startswith("abs_")) for name in names]
        return {key: statistics.reduction(*key) for key in keys}

    def _saved(self, step: int, mode: _modes, worker: str | None) -> Saved:
        records = self._trial._records(step, mode)
        if worker is not None and worker not in (
            names := [w.name for w in self._trial._run.savers()]
        ):
            raise InvalidWorker(f"there is no worker {worker!r}, only {', '.join(names)}")
        for each, record in records:
            if worker in (None, each.name) and self.name in record.layout.places:
                return Saved(each, record, self.name)
        whose = f" of {worker}" if worker else ""
        raise TensorUnavailableForStep(f"{mode.name} step {step}{whose} does not have {self.name}")
