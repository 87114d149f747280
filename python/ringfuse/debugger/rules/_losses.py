"""The rules about the course of the loss. They read every step's, whatever the save schedule."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._rules.modes import modes
from ..._rules.parameters import Count, Patterns
from .._reader import Series, Worker
from ._built_in import BuiltIn, Selecting, earliest, matches
from ._rule import Finding
from ._trend import Estimate, fall, mean_of

_NO_LOSS = "no loss was saved; register the loss module, or call record_tensor_value"
_NO_EVALUATION = (
    "it needs a training loss and an evaluation loss. In evaluation, call a loss module or a "
    "Keras loss object, or give the loss to record_tensor_value or save_scalar"
)


def curves_of(worker: Worker, phase: modes, patterns: Patterns = ()) -> dict[str, Series]:
    return {
        name: series
        for (name, own), series in worker.losses.items()
        if own is phase and (not patterns or matches(worker, name, patterns, ()))
    }


class LossNotDecreasing(Selecting):
    """The loss has stopped falling, or rises, by more than its noise can explain."""

    use_losses_collection: bool = True
    num_steps: Count = 10
    diff_percent: float = 0.1
    increase_threshold_percent: float = 5
    mode: modes | None = None

    _LACK = _NO_LOSS
    _ADVICE = (
        "If the model has not simply converged, try another learning rate, and see that the "
        "optimizer steps and that the labels belong to their inputs."
    )

    def _prepare(self) -> None:
        self._next_checks: dict[Any, int] = {}
        self._others: dict[tuple[Worker, str, modes], Series] = {}

    def _look(self, last: float, is_final: bool) -> Finding | None:
        return earliest(
            self._follow(worker, name, series, last, is_final)
            for worker in self._run.savers()[:1]
            for name, series in self._curves(worker, last, is_final).items()
        )

    def _curves(self, worker: Worker, last: float, is_final: bool) -> dict[str, Series]:
        """Other selected scalars are there only at their saved steps."""
        for saved in self._new_tensors(worker, last):
            phase = saved.record.phase
            if (
                saved.is_raw
                and math.prod(saved.shape) == 1
                and (saved.name, phase) not in worker.losses
            ):
                series = self._others.setdefault((worker, saved.name, phase), Series([], []))
                series.steps.append(saved.record.step)
                series.values.append(float(saved.value().item()))
        # An evaluation before training is flat, so it stands in only if training never came.
        unless_chosen = list(modes) if is_final else [modes.TRAIN]
        asked = [self.mode] if self.mode and self.mode is not modes.GLOBAL else unless_chosen
        for phase in asked:
            found = {
                name: series
                for name, series in curves_of(worker, phase).items()
                if self.use_losses_collection or matches(worker, name, *self._selection())
            }
            found |= {
                key[1]: each for key, each in self._others.items() if key[::2] == (worker, phase)
            }
            if found:
                return found
        return {}

    def _follow(
        self, worker: Worker, name: str, series: Series, last: float, is_final: bool
    ) -> Finding | None:
        start = bisect.bisect_left(series.steps, self._next_step)
        count, key = bisect.bisect(series.steps, last) - start, (worker, name, id(series))
        self._lack = f"{name} has {count} values, and a trend needs {max(self.num_steps, 6)}"
        # Checks grow apart, so that all of them together take linear time.
        while (length := self._next_checks.get(key, 30 * self.num_steps)) <= count:
            self._next_checks[key] = length + max(self.num_steps, length // 10)
            if finding := self._judge_curve(worker, name, series, start, length, False):
                return finding
        if is_final and count >= max(self.num_steps, 6):
            return self._judge_curve(worker, name, series, start, count, True)
        return None

    def _judge_curve(
        self, worker: Worker, name: str, series: Series, start: int, length: int, is_final: bool
    ) -> Finding | None:
        # One criterion may serve several heads, and the gap between those is no noise.
        steps, places = np.unique(series.steps[start : start + length], return_inverse=True)
        values = np.bincount(places, series.values[start : start + length]) / np.bincount(places)
        if len(steps) < (max(self.num_steps, 6) if is_final else 30 * self.num_steps):
            self._lack = f"{name} has values from only {len(steps)} steps"
            return None
        self._has_judged = True
        if not np.isfinite(values).all():
            if np.isfinite(values[-1]):
                return None
            step = int(steps[~np.isfinite(values)][0])
            return Finding(
                step, f"{name} is not finite. Try a lower learning rate.", name, worker.rank
            )
        thirds, when = np.array_split(values, 3), np.array_split(steps, 3)
        for earlier in (0, 1) if len(steps) >= 30 * self.num_steps else (0,):
            change = fall(thirds[earlier], thirds[2])
            if how := self._verdict(change, earlier == 0, is_final):
                spans = [
                    f"{thirds[i].mean():.4g} in steps {when[i][0]} to {when[i][-1]}"
                    for i in (earlier, 2)
                ]
                message = (
                    f"{name} {how}: its mean was {spans[0]}, and {spans[1]}, a change of "
                    f"{-change.value:+.2f}% ± {change.error:.2f}%. {self._ADVICE}"
                )
                return Finding(int(steps[-1]), message, name, worker.rank)
        return None

    def _verdict(self, change: Estimate, is_since_start: bool, is_final: bool) -> str | None:
        excess, error = change.value - self.diff_percent, change.error
        if change.value + 3 * error < -self.increase_threshold_percent:
            return "is rising"
        if is_since_start and is_final:
            return "has not fallen" if excess < 2.5 * error else None
        if change.value + 3 * error < 0:  # A rise that is allowed, such as after a restart.
            return None
        # No sign of a fall, and enough steps to rule out one of a few percent.
        is_flat = excess < error and excess + 3 * error < (5 if is_since_start else 3)
        return "is not decreasing" if is_flat else None


class _Pass(NamedTuple):
    """One evaluation, and the training since the one before."""

    step: int
    loss: Estimate
    training: list[float]


class _WithEvaluations(BuiltIn):
    def _prepare(self) -> None:
        self._passed = collections.Counter[Any]()

    def _new_passes(
        self, key: Any, training: Series, evaluation: Series, last: float, is_final: bool
    ) -> Iterator[_Pass]:
        """A pass is whole once training has gone on, or the run has ended."""
        steps = evaluation.steps
        while (start := self._passed[key]) < len(steps):
            trained = bisect.bisect(training.steps, steps[start])
            if trained == len(training.steps) and not is_final:
                return
            resumes = training.steps[trained] if trained < len(training.steps) else math.inf
            if steps[(end := bisect.bisect_left(steps, resumes)) - 1] > last:
                return
            self._passed[key] = end
            since = bisect.bisect(training.steps, steps[start - 1]) if start else 0
            loss = mean_of(evaluation.values[start:end])
            if math.isfinite(loss.value) and steps[start] >= self._next_step:
                yield _Pass(steps[end - 1], loss, training.values[since:trained])

    @staticmethod
    def _pairs(worker: Worker, patterns: Patterns = ()) -> Iterator[tuple[str, Series, Series]]:
        """Of the same name, or else the first of each."""
        training, evaluation = (curves_of(worker, m, patterns) for m in (modes.TRAIN, modes.EVAL))
        names = [(name, name) for name in training if name in evaluation]
        for trained, evaluated in names or itertools.islice(zip(training, evaluation), 1):
            yield evaluated, training[trained], evaluation[evaluated]


class Overfit(_WithEvaluations):
    """The evaluation loss is well above the training loss, and no longer follows it down."""

    tensor_regex: Patterns = ()
    start_step: int = 0
    patience: Count = 1
    ratio_threshold: float = 0.1

    _LACK = _NO_EVALUATION

    def _prepare(self) -> None:
        super()._prepare()
        self._best: dict[Any, float] = {}
        self._strikes = collections.Counter[Any]()

    def _look(self, last: float, is_final: bool) -> Finding | None:
        for worker in self._run.savers()[:1]:
            for name, training, evaluation in self._pairs(worker, self.tensor_regex):
                for each in self._new_passes((worker, name), training, evaluation, last, is_final):
                    if each.training and (message := self._judge_pass((worker, name), name, each)):
                        return Finding(each.step, message, name, worker.rank)
        return None

    def _judge_pass(self, key: Any, name: str, evaluation: _Pass) -> str | None:
        loss, limit, best = evaluation.loss, self.ratio_threshold, self._best.get(key)
        self._best[key] = loss.value if best is None else min(best, loss.value)
        if evaluation.step < self.start_step:
            return None
        self._has_judged = True
        trained = mean_of(evaluation.training[len(evaluation.training) // 2 :])
        scale = abs(trained.value) or math.ulp(1)
        sure_gap = (loss.value - trained.value - 2 * math.hypot(loss.error, trained.error)) / scale
        has_risen = best is not None and loss.value - best > abs(best) * limit
        is_overfit = sure_gap > limit * (1 if has_risen else 10)
        self._strikes[key] = self._strikes[key] + 1 if is_overfit else 0
        if self._strikes[key] < self.patience:
            return None
        return (
            f"{name} is {loss.value:.4g} in evaluation, {(loss.value - trained.value) / scale:.0%} "
            f"above the {trained.value:.4g} of training. Its best was {self._best[key]:.4g}. Try "
            "more data, augmentation, dropout or weight decay, or stop earlier."
        )


class Overtraining(_WithEvaluations):
    """The loss has had no new best for several evaluations, or periods of 500 training steps."""

    patience_train: Count = 5
    patience_validation: Count = 10
    delta: float = 0.01

    _LACK = "it needs two evaluations, or the loss of 1000 training steps"
    _PERIOD = 500

    def _prepare(self) -> None:
        super()._prepare()
        self._records: dict[Any, tuple[float, int, int]] = {}  # The best, its step, and the wait.

    def _look(self, last: float, is_final: bool) -> Finding | None:
        found = []
        for worker in self._run.savers()[:1]:
            for name, series in curves_of(worker, modes.TRAIN).items():
                periods = self._new_periods((worker, name, modes.TRAIN), series, last)
                found.append(self._await_best(worker, name, modes.TRAIN, periods))
            for name, training, evaluation in self._pairs(worker):
                passes = self._new_passes((worker, name), training, evaluation, last, is_final)
                found.append(self._await_best(worker, name, modes.EVAL, passes))
        return earliest(found)

    def _new_periods(self, key: Any, series: Series, last: float) -> Iterator[_Pass]:
        while (end := self._passed[key] + self._PERIOD) <= bisect.bisect(series.steps, last):
            self._passed[key] = end
            if math.isfinite((loss := mean_of(series.values[end - self._PERIOD : end])).value):
                yield _Pass(series.steps[end - 1], loss, [])

    def _await_best(
        self, worker: Worker, name: str, phase: modes, points: Iterator[_Pass]
    ) -> Finding | None:
        is_training = phase is modes.TRAIN
        patience = self.patience_train if is_training else self.patience_validation
        for step, (loss, _), _ in points:
            best, when, waited = self._records.get((worker, name, phase), (math.inf, 0, 0))
            self._has_judged |= best < math.inf
            best, when, waited = (
                (loss, step, 0) if loss < best - self.delta else (best, when, waited + 1)
            )
            self._records[worker, name, phase] = best, when, waited
            if waited >= patience:
                span = (
                    f"{waited * self._PERIOD} training steps"
                    if is_training
                    else f"{waited} evaluations"
                )
                message = (
                    f"For {span}, {name} has not been {self.delta:g} below the {best:.4g} of step "
                    f"{when}. Stop and keep that step's checkpoint, or lower the learning rate."
                )
                return Finding(step, message, name, worker.rank)
        return None
