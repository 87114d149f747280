"""The rules about what flows between layers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._rules.modes import modes
from ..._rules.parameters import Count, Patterns
from .._reader import Saved, Worker
from ._built_in import EachTensor, Selecting, matches
from ._losses import curves_of
from ._rule import Finding
from ._trend import fall

_FEWEST_CASES = 100


def channel_axis(saved: Saved) -> int:
    """Keras's layers put channels last, and their tensors' names have a slash."""
    return 1 if len(saved.shape) > 3 and "/" not in saved.name else -1


def by_unit(saved: Saved, axis: int | None = None) -> NDArray[Any]:
    """A row for each case, and a column for each feature or channel."""
    value = np.moveaxis(np.atleast_1d(saved.value()), axis or channel_axis(saved), -1)
    return value.reshape(-1, value.shape[-1])


class _Activity:
    """In how many cases each unit of each layer has been active."""

    def __init__(self) -> None:
        self._counts: dict[Any, tuple[NDArray[Any], int]] = {}

    def add(self, saved: Saved, active: NDArray[np.bool_], least_percent: float) -> float | None:
        """The percentage of the layer's units that are idle, once there are cases enough."""
        key = saved.worker, saved.name, active.shape[1]
        counts, cases = self._counts.get(key, (0, 0))
        counts, cases = self._counts[key] = counts + active.sum(0), cases + len(active)
        if cases < _FEWEST_CASES:
            return None
        return 100 * float(np.mean(100 * counts < least_percent * cases))


class DeadRelu(EachTensor):
    """More than `threshold_layer` percent of a layer's ReLUs are hardly ever above zero."""

    tensor_regex: Patterns = (".*relu_output",)
    threshold_inactivity: float = 1.0
    threshold_layer: float = 50.0

    _LACK = "too few ReLU outputs were saved; add relu_output to include_regex"
    _COLLECTIONS = {"relu_output": {"include_regex": "relu_output"}}

    def _prepare(self) -> None:
        self._activity = _Activity()

    def _selection(self) -> tuple[Iterable[str], Iterable[str]]:
        return self.tensor_regex, ()

    def _check(self, saved: Saved) -> str | None:
        if not saved.is_raw or 0 in saved.shape:
            return None
        if (
            dead := self._activity.add(saved, by_unit(saved) > 0, self.threshold_inactivity)
        ) is None:
            return None
        self._has_judged = True
        if dead <= self.threshold_layer:
            return None
        return (
            f"{dead:.0f}% of the units of {saved.name} were active in under "
            f"{self.threshold_inactivity:g}% of cases. Try a lower learning rate, LeakyReLU, or "
            "normalisation before the activation."
        )


class SaturatedActivation(Selecting):
    """More than `threshold_layer` percent of a tanh's or sigmoid's units stay on its flat parts."""

    threshold_tanh_min: float = -9.4999
    threshold_tanh_max: float = 9.4999
    threshold_sigmoid_min: float = -23
    threshold_sigmoid_max: float = 16.99999
    threshold_inactivity: float = 1.0
    threshold_layer: float = 50.0

    _LACK = "too few tanh or sigmoid values were saved; add (tanh|sigmoid)_ to include_regex"
    _UNLESS_CHOSEN = (r"(tanh|sigmoid)_input", r"^(tanh|sigmoid)_output$"), ()
    _COLLECTIONS = {"saturation": {"include_regex": "^(tanh|sigmoid)_(in|out)put$"}}

    def _prepare(self) -> None:
        self._activity = _Activity()

    def _check(self, saved: Saved) -> str | None:
        text = saved.role or saved.name.lower()
        if not saved.is_raw or 0 in saved.shape or not ("tanh" in text or "sigmoid" in text):
            return None
        values = by_unit(saved)
        if is_tanh := "tanh" in text:
            bounds = np.array([self.threshold_tanh_min, self.threshold_tanh_max])
        else:
            bounds = np.array([self.threshold_sigmoid_min, self.threshold_sigmoid_max])
        if "output" in text:  # Keras's layers with an activation of their own show no more.
            bounds = (np.tanh(bounds) if is_tanh else 1 / (1 + np.exp(-bounds))).astype(
                values.dtype
            )
        active = (bounds[0] < values) & (values < bounds[1])
        if (saturated := self._activity.add(saved, active, self.threshold_inactivity)) is None:
            return None
        self._has_judged = True
        if saturated <= self.threshold_layer:
            return None
        return (
            f"{saturated:.0f}% of the units of {saved.name} are saturated, and pass no gradient. "
            "Scale the inputs, or try a smaller initial scale or normalisation."
        )


class PoorWeightInitialization(EachTensor):
    """In the first steps, the signal grows or fades from layer to layer, or no gradient is left."""

    activation_inputs_regex: Patterns = (".*relu_input", "^relu_output$")
    threshold: float = 10.0
    distribution_range: float = 0.001
    patience: Count = 5
    steps: Count = 10

    _LACK = (
        "it needs two ReLU layers' values, or whole gradients and the loss, from the first steps"
    )
    _COLLECTIONS = {"relu_input": {"include_regex": "^relu_(in|out)put$"}}
    _ADVICE = "Try the framework's default initial values, or He's for ReLU."

    def _prepare(self) -> None:
        self._done: set[Any] = set()

    def _look_at(self, worker: Worker, last: float) -> Finding | None:
        training = (each for each in worker.records[: 10 * self.steps] if each.phase is modes.TRAIN)
        for record in training:
            if record.mode_step >= self.steps or record.step > last:
                break
            tensors = [Saved(worker, record, name) for name in record.layout.places]
            for test in (self._variances, self._gradients):
                if (worker, record.step, test) not in self._done and (
                    finding := test(tensors, worker)
                ):
                    return finding
        return None

    def _variances(self, tensors: list[Saved], worker: Worker) -> Finding | None:
        chosen = [t for t in tensors if matches(worker, t.name, self.activation_inputs_regex, ())]
        chosen = [t for t in chosen if t.role != "relu_output"] or chosen
        known = [(t, found.variance) for t in chosen if (found := t.statistics())]
        self._done.add((worker, tensors[0].record.step, self._variances))
        if len(known) < 2:
            return None
        self._has_judged = True
        (first, early), (final, late) = known[0], known[-1]
        # For each layer, since even good initial values lose a constant factor in each.
        ratio = max(early, late) / min(early, late) if min(early, late) else math.inf
        if not (factor := ratio ** (1 / (len(known) - 1))) > self.threshold:
            return None
        message = (
            f"The variance goes from {early:.3g} at {first.name} to {late:.3g} at {final.name}, a "
            f"factor of {factor:.3g} for each layer. {self._ADVICE}"
        )
        return Finding(final.record.step, message, final.name, worker.rank)

    def _gradients(self, tensors: list[Saved], worker: Worker) -> Finding | None:
        losses = next(iter(curves_of(worker, modes.TRAIN).values()), ((), ()))[1][
            : 2 * self.patience
        ]
        if len(losses) < 2 * self.patience:
            return None
        self._done.add((worker, tensors[0].record.step, self._gradients))
        chosen = [
            t for t in tensors if len(t.shape) > 1 and matches(worker, t.name, (), ["gradients"])
        ]
        spreads = [np.ptp(np.percentile(t.value(), [5, 95])) for t in chosen if t.is_raw]
        if not spreads or not np.isfinite([*spreads, *losses]).all():
            return None
        self._has_judged = True
        change = fall(*np.array_split(np.array(losses), 2))
        if max(spreads) >= self.distribution_range or change.value > 2 * change.error + 0.1:
            return None
        message = (
            f"In every layer, nine tenths of the gradient lie within {max(spreads):.3g}, and the "
            f"loss did not fall in the first {len(losses)} steps. {self._ADVICE}"
        )
        return Finding(chosen[0].record.step, message, chosen[0].name, worker.rank)
