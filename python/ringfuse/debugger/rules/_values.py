"""The rules about the values of weights, gradients and any other tensor."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._rules.modes import modes
from ..._rules.parameters import Count
from .._reader import Saved, Worker
from ..trials import Trial
from ._built_in import EachTensor, Selecting, earliest
from ._rule import Finding

_STEPS_TO_FIND_SCALE = 30
_NOT_SAVED = "none of the tensors that it selects was saved"


class VanishingGradient(EachTensor):
    """The mean magnitude of a weight's gradient is below `threshold`."""

    threshold: float = 1e-7

    _LACK = "no gradients were saved; include the collection gradients"

    def _selection(self) -> tuple[Iterable[str], Iterable[str]]:
        return (), ["gradients"]

    def _check(self, saved: Saved) -> str | None:
        # A bias before a normalisation rightly has none.
        if "bias" in saved.name.lower() or not (found := saved.statistics()) or not found.size:
            return None
        used = found.size - found.zeros  # An embedding's other rows took no part.
        if not used and saved.record.mode_step == 0:  # As below a layer that starts at zero.
            return None
        self._has_judged = True
        if not (mean := found.abs_sum / max(used, 1)) < self.threshold:
            return None
        return (
            f"The mean magnitude of {saved.name} is {mean:.3g}, below {self.threshold:g}, so that "
            "layer hardly learns. Try ReLU in place of sigmoid or tanh, normalisation layers, "
            "residual connections, or a larger initial scale."
        )


class ExplodingTensor(Selecting):
    """A tensor, or any step's loss, has a NaN or an infinity."""

    only_nan: bool = False

    _LACK = _NOT_SAVED
    _UNLESS_CHOSEN = (".",), ()
    _IN_SURVEY = {"collection_names": "losses,weights,biases,gradients,default"}  # Masks have -inf.
    _ADVICE = (
        "Try a lower learning rate or gradient clipping, and look for bad values in the input."
    )

    def _prepare(self) -> None:
        self._losses_seen = collections.Counter[Any]()

    def _look_at(self, worker: Worker, last: float) -> Finding | None:
        return earliest([super()._look_at(worker, last), *self._look_at_losses(worker, last)])

    def _look_at_losses(self, worker: Worker, last: float) -> Iterable[Finding]:
        if self.tensor_regex or "losses" not in (self.collection_names or ["losses"]):
            return
        for (name, phase), (steps, values) in worker.losses.items():
            for index in range(self._losses_seen[worker, name, phase], len(steps)):
                if steps[index] > last:
                    break
                self._losses_seen[worker, name, phase], self._has_judged = index + 1, True
                value = values[index]
                is_bad = math.isnan(value) or (math.isinf(value) and not self.only_nan)
                if is_bad and steps[index] >= self._next_step:
                    yield Finding(
                        steps[index], f"{name} is {value}. {self._ADVICE}", name, worker.rank
                    )
                    break

    def _check(self, saved: Saved) -> str | None:
        is_gradient = "gradients" in saved.worker.tensors[saved.name]["collections"]
        # A loss scaler makes gradients overflow on purpose, and skips those steps.
        if (is_gradient and saved.worker.notes["scaled"]) or not (found := saved.statistics()):
            return None
        self._has_judged = True
        if not found.nans and (self.only_nan or not found.infinities):
            return None
        return (
            f"Of the {found.size} elements of {saved.name}, {found.nans:.0f} are NaN and "
            f"{found.infinities:.0f} infinite. {self._ADVICE}"
        )


class AllZero(Selecting):
    """At least `threshold` percent of a tensor's elements are zero."""

    threshold: float = 100
    start_step: int = 0

    _LACK = _NOT_SAVED
    _IN_SURVEY = {
        "collection_names": "weights,inputs",
        "tensor_regex": "^image_input$",
        "start_step": "1",
    }

    def _prepare(self) -> None:
        self._require_choice()

    def _check(self, saved: Saved) -> str | None:
        is_excused = saved.role == "frozen" and not self.tensor_regex
        if saved.record.mode_step < self.start_step or is_excused:
            return None
        if not (found := saved.statistics()) or not found.size:
            return None
        self._has_judged = True
        if (percent := 100 * found.zeros / found.size) < self.threshold:
            return None
        return (
            f"{percent:.4g}% of {saved.name} is zero. Look at how the input is loaded and scaled, "
            "at the layer's initial values, and at any mask."
        )


class TensorVariance(Selecting):
    """A tensor's variance is above `max_threshold` or below `min_threshold`."""

    max_threshold: float | None = None
    min_threshold: float | None = None

    _LACK = _NOT_SAVED
    _IN_SURVEY = None

    def _prepare(self) -> None:
        self._require_choice()
        if self.max_threshold is None and self.min_threshold is None:
            raise ValueError("TensorVariance needs max_threshold or min_threshold")

    def _check(self, saved: Saved) -> str | None:
        if not (found := saved.statistics()):
            return None
        self._has_judged = True
        if self.max_threshold is not None and found.variance > self.max_threshold:
            how = f"above {self.max_threshold:g}. Try a lower learning rate, or weight decay"
        elif self.min_threshold is not None and found.variance < self.min_threshold:
            how = f"below {self.min_threshold:g}. Look at its initial values, and at what feeds it"
        else:
            return None
        return f"The variance of {saved.name} is {found.variance:.3g}, {how}."


def _should_move(saved: Saved) -> bool:
    """A loss scaler skips the first steps while it finds its scale."""
    is_early = saved.worker.notes["scaled"] and saved.record.mode_step < _STEPS_TO_FIND_SCALE
    return saved.record.phase is modes.TRAIN and not is_early


class WeightUpdateRatio(EachTensor):
    """Between two saved steps, a weight's mean change is too large or too small for its size."""

    num_steps: Count | None = None
    large_threshold: float = 10.0
    small_threshold: float = 1e-8
    epsilon: float = 1e-9

    _LACK = "it needs whole weights, not reductions, from two training steps; save them more often"

    def _prepare(self) -> None:
        self._earlier: dict[tuple[Worker, str], Saved] = {}

    def _selection(self) -> tuple[Iterable[str], Iterable[str]]:
        return (), ["weights"]

    def _check(self, saved: Saved) -> str | None:
        if (
            not saved.is_raw
            or not _should_move(saved)
            or saved.role == "frozen"
            or 0 in saved.shape
        ):
            return None
        earlier = self._earlier.setdefault((saved.worker, saved.name), saved)
        if saved.record.mode_step - earlier.record.mode_step < (self.num_steps or 1):
            return None
        self._earlier[saved.worker, saved.name] = saved
        before, after = (each.value().astype(float) for each in (earlier, saved))
        if before.shape != after.shape or not before.any():
            return None
        self._has_judged = True
        ratio = np.abs(after - before).mean() / (np.abs(before).mean() + self.epsilon)
        if ratio < self.small_threshold:
            how = f"below {self.small_threshold:g}. Try a higher learning rate"
        elif ratio > self.large_threshold:
            how = f"above {self.large_threshold:g}. Try a lower learning rate"
        else:
            return None
        since = f"Since step {earlier.record.step}"
        return f"{since}, {saved.name} has moved by {ratio:.3g} of its size, {how}."


class UnchangedTensor(Selecting):
    """A tensor's last `num_steps` saved values in training are all close."""

    num_steps: Count = 3
    rtol: float = 1e-5
    atol: float = 1e-8
    equal_nan: bool = False

    _LACK = "it needs whole tensors, not reductions, from several steps; save them more often"
    _IN_SURVEY = {"collection_names": "weights"}

    def _prepare(self) -> None:
        self._require_choice()
        self._streaks: dict[tuple[Worker, str], tuple[Saved, int, int]] = {}

    def _check(self, saved: Saved) -> str | None:
        is_excused = saved.role == "frozen" and not self.tensor_regex
        if not saved.is_raw or not _should_move(saved) or is_excused:
            return None
        first, length, seen = self._streaks.get((saved.worker, saved.name), (saved, 0, 0))
        if first.shape != saved.shape or not np.allclose(
            saved.value(), first.value(), self.rtol, self.atol, self.equal_nan
        ):
            first, length = saved, 0
        self._streaks[saved.worker, saved.name] = first, length + 1, seen + 1
        self._has_judged |= seen + 1 >= self.num_steps
        if length + 1 < max(self.num_steps, 2):
            return None
        return (
            f"{saved.name} has not changed since step {first.record.step}. See that the optimizer "
            "has it, that a gradient reaches it, and that the learning rate is not zero."
        )


class SimilarAcrossRuns(Selecting):
    """A tensor is close to the same one of another run, at the same step after the first."""

    rtol: float = 1e-5
    atol: float = 1e-8

    _LACK = "the runs have no whole tensor in common at any step after the first"
    _UNLESS_CHOSEN = (), ("weights",)
    _IN_SURVEY = None

    def __init__(
        self, base_trial: Trial, other_trials: Any = None, *values: Any, **named: Any
    ) -> None:
        if not other_trials:
            raise ValueError(
                "SimilarAcrossRuns needs other_trials, which a job gives as other_trial_0"
            )
        others = [other_trials] if isinstance(other_trials, Trial) else other_trials
        super().__init__(base_trial, *values, other_trials=others, **named)

    def _look(self, last: float, is_final: bool) -> Finding | None:
        for other in self._trials()[1:]:
            if not (other.loaded_all_steps or is_final):
                last = min(last, other._last_complete(modes.GLOBAL))
        return super()._look(last, is_final)

    def _check(self, saved: Saved) -> str | None:
        if not saved.is_raw or saved.record.step == 0 or saved.role == "frozen":
            return None
        for other in self._trials()[1:]:
            worker = other._run.workers.get(saved.worker.rank)
            record = worker and worker.by_step[saved.record.mode].get(saved.record.mode_step)
            if not worker or not record or saved.name not in record.layout.places:
                continue
            if (theirs := Saved(worker, record, saved.name)).is_raw and theirs.shape == saved.shape:
                self._has_judged = True
                if np.allclose(saved.value(), theirs.value(), self.rtol, self.atol):
                    return (
                        f"{saved.name} is the same as in {other.path}. If the runs were meant to "
                        "differ, see that the changed setting or seed reaches the script."
                    )
        return None
