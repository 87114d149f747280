"""The rules about the data, and about the predictions made of it."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._rules.modes import modes
from ..._rules.parameters import Axis, Count, Patterns, Words
from .._reader import Record, Saved, Worker
from ._activations import by_unit
from ._built_in import BuiltIn, EachTensor, matches
from ._rule import Finding

_LABELS = {
    "include_regex": "^labels$,^predictions$",
    "train.save_interval": "50",
    "eval.save_interval": "1",
}
_NO_LABELS = "too few labels and predictions were saved; include the collection outputs, and often"
_FEWEST_IN_CLASS = 20
_MOST_CLASSES = 1 << 20


class CheckInputImages(EachTensor):
    """A channel of the images that reach the first convolution has a mean far from zero."""

    threshold_mean: float = 0.2
    threshold_samples: Count = 500
    regex: Patterns = (".*hybridsequential0_input_0", "^image_input$")
    channel: Axis | None = None

    _LACK = "too few images were saved; add image_input to include_regex, and save it more often"
    _COLLECTIONS = {
        "images": {"include_regex": "^image_input$", "save_interval": "10", "end_step": "500"}
    }
    _IN_SURVEY = {"threshold_mean": "1"}  # Pixels from 0 to 1 are fine.

    def _prepare(self) -> None:
        self._totals: dict[Any, tuple[Any, int]] = {}

    def _selection(self) -> tuple[Iterable[str], Iterable[str]]:
        return self.regex, ()

    def _check(self, saved: Saved) -> str | None:
        if not saved.is_raw or len(saved.shape) < 3 or 0 in saved.shape:
            return None
        means = by_unit(saved, self.channel).mean(0, dtype=float)
        sums, images = self._totals.get(key := (saved.worker, saved.name, len(means)), (0, 0))
        sums, images = self._totals[key] = sums + means * saved.shape[0], images + saved.shape[0]
        if images < self.threshold_samples:
            return None
        self._has_judged = True
        worst = np.abs(sums).argmax()
        if not abs(mean := sums[worst] / images) > self.threshold_mean:
            return None
        return (
            f"Over {images} images, channel {worst} of {saved.name} has a mean of {mean:.3g}. "
            "Subtract the data's mean, and divide by its standard deviation."
        )


class NLPSequenceRatio(EachTensor):
    """A token, such as padding or the unknown one, makes up too much of the input."""

    tensor_regex: Patterns = (".*embedding0_input_0", "^embedding_input$")
    token_values: Words = ("0",)
    token_thresholds_percent: Words = ("50",)

    _LACK = "no tokens were saved; add embedding_input to include_regex"
    _COLLECTIONS = {"tokens": {"include_regex": "^embedding_input$"}}

    def _prepare(self) -> None:
        if len(self.token_values) != len(self.token_thresholds_percent):
            raise ValueError("token_values and token_thresholds_percent must be equally long")
        self._limits = dict(
            zip(map(float, self.token_values), map(float, self.token_thresholds_percent))
        )
        self._counts = collections.defaultdict[Any, collections.Counter[Any]](collections.Counter)

    def _selection(self) -> tuple[Iterable[str], Iterable[str]]:
        return self.tensor_regex, ()

    def _check(self, saved: Saved) -> str | None:
        if not saved.is_raw or 0 in saved.shape:
            return None
        tokens, counts = saved.value(), self._counts[saved.worker, saved.name]
        if saved.role and tokens.max() < 2:  # The segments of a pair of sentences are no tokens.
            return None
        self._has_judged = True
        counts["all"] += tokens.size
        counts.update({token: int((tokens == token).sum()) for token in self._limits})
        for token, limit in self._limits.items():
            if (percent := 100 * counts[token] / counts["all"]) > limit:
                return (
                    f"The token {token:g} is {percent:.0f}% of {saved.name}. Batch sequences of "
                    "like length and pad less, or enlarge the vocabulary."
                )
        return None


def _classes_in(labels: NDArray[Any], scores: NDArray[Any] | None) -> tuple[Any, Any] | None:
    """Whole numbers for both, or None where the task is no classification."""
    if labels.ndim == 2 and labels.shape[1] > 1 and np.allclose(labels.sum(1), 1, atol=0.01):
        labels = labels.argmax(1)
    truth = labels.reshape(-1)
    if not truth.size or not np.array_equal(truth, np.clip(np.floor(truth), -100, _MOST_CLASSES)):
        return None
    if scores is None:
        guess = None
    elif scores.size == truth.size and np.array_equal(scores, np.floor(scores)):
        guess = scores.reshape(-1)
    elif scores.size == truth.size and truth.max() <= 1:
        guess = scores.reshape(-1) > (0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0)
    elif scores.ndim > 1 and scores.size > truth.size and not scores.size % truth.size:
        is_last = scores.shape[-1] * truth.size == scores.size
        guess = scores.argmax(-1 if is_last else 1).reshape(-1)
    else:
        return None
    if guess is not None and guess.size != truth.size:
        return None
    kept = truth >= 0  # Frameworks ignore the negative ones.
    return truth[kept].astype(int), None if guess is None else guess[kept].astype(int)


class _Classifying(BuiltIn):
    """Predictions are judged once the run has ended, since an untrained model gets them wrong."""

    _LACK = _NO_LABELS
    _COLLECTIONS = {"outputs": _LABELS}
    _RECENT = 2000

    def _prepare(self) -> None:
        self._trained = collections.deque[tuple[int, int]](maxlen=self._RECENT)
        # All of the last evaluation, since its data is often sorted by class.
        self._evaluated = collections.Counter[tuple[int, int]]()
        self._evaluation: int | None = None
        self._place = 0, "", 0  # The step, tensor and rank of the latest predictions.

    def _sources(self) -> list[tuple[Iterable[str], Iterable[str]]]:
        """The selections of the labels and of the predictions."""
        raise NotImplementedError

    def _new_labels(self, last: float) -> Iterator[tuple[Saved, NDArray[Any]]]:
        for worker in self._run.savers()[:1]:
            for record in self._new_records(worker, last):
                labels, scores = (self._find(worker, record, each) for each in self._sources())
                if labels and (
                    found := _classes_in(labels.value(), scores.value() if scores else None)
                ):
                    truth, guess = found
                    if scores and guess is not None:
                        self._add(record, zip(truth.tolist(), guess.tolist()))
                        self._place = record.step, scores.name, worker.rank
                    yield labels, truth

    def _add(self, record: Record, pairs: Iterable[tuple[int, int]]) -> None:
        if record.phase is modes.TRAIN:
            self._trained.extend(pairs)
            self._evaluation = None
        elif record.phase is modes.EVAL:
            # The steps of other modes tell evaluations apart, even if none of them was saved.
            if (evaluation := record.step - record.mode_step) != self._evaluation:
                self._evaluated.clear()
            self._evaluation = evaluation
            self._evaluated.update(pairs)

    @staticmethod
    def _find(worker: Worker, record: Record, selection: Any) -> Saved | None:
        names = (name for name in record.layout.places if matches(worker, name, *selection))
        return next((each for name in names if (each := Saved(worker, record, name)).is_raw), None)

    def _latest_pairs(self) -> collections.Counter[tuple[int, int]]:
        """How often each label got each prediction, lately."""
        trained = list(self._trained)
        return self._evaluated or collections.Counter(trained[len(trained) // 2 :])

    def _about_predictions(self, message: str) -> Finding:
        step, tensor, rank = self._place
        return Finding(step, message, tensor, rank)


def _totals(pairs: collections.Counter[tuple[int, int]], side: int) -> dict[int, int]:
    """By label or by prediction, of the classes with cases enough."""
    totals = collections.Counter[int]()
    for pair, count in pairs.items():
        totals[pair[side]] += count
    return {each: total for each, total in sorted(totals.items()) if total >= _FEWEST_IN_CLASS}


class ClassImbalance(_Classifying):
    """One class is far more common than another, or in the end is mostly predicted wrong."""

    threshold_imbalance: float = 10
    threshold_misprediction: float = 0.7
    samples: Count = 500
    argmax: bool = False  # Accepted: the shapes tell.
    labels_regex: Patterns = (".*labels",)
    predictions_regex: Patterns = (".*predictions",)

    _IN_SURVEY = {"threshold_misprediction": "1"}  # Confusion reports that.

    def _prepare(self) -> None:
        super()._prepare()
        self._counts = collections.Counter[int]()

    def _sources(self) -> list[tuple[Iterable[str], Iterable[str]]]:
        return [(self.labels_regex, ()), (self.predictions_regex, ())]

    def _look(self, last: float, is_final: bool) -> Finding | None:
        for saved, labels in self._new_labels(last):
            if saved.record.phase is not modes.TRAIN:  # Evaluation data is often sorted.
                continue
            self._counts.update(labels.tolist())
            # With fewer for each class, chance alone would make some rare.
            if (total := sum(self._counts.values())) >= max(self.samples, 30 * len(self._counts)):
                self._has_judged = True
                (common, most), *_, (rare, least) = self._counts.most_common() * 2
                if most / least > self.threshold_imbalance:
                    message = (
                        f"Of {total} labels, class {common} has {most} and class {rare} only "
                        f"{least}. Sample the rare classes more often, or weight the loss."
                    )
                    return Finding(saved.record.step, message, saved.name, saved.worker.rank)
        pairs = self._latest_pairs() if is_final and self._has_judged else collections.Counter()
        for label, total in _totals(pairs, 0).items():
            if (wrong := 1 - pairs[label, label] / total) > self.threshold_misprediction:
                return self._about_predictions(
                    f"{wrong:.0%} of the latest {total} cases of class {label} were predicted "
                    "wrong. Give it more examples or more weight, and look at its labels."
                )
        return None


class Confusion(_Classifying):
    """In the end, too few of the predictions of a class are right, or too many are one other's."""

    category_no: Count | None = None  # Accepted: the labels tell.
    labels: Patterns = ()
    predictions: Patterns = ()
    labels_collection: Words = ()
    predictions_collection: Words = ()
    min_diag: float = 0.9
    max_off_diag: float = 0.1

    _IN_SURVEY = {"min_diag": "0.3", "max_off_diag": "0.5"}  # Hard data does not reach 90%.

    def _sources(self) -> list[tuple[Iterable[str], Iterable[str]]]:
        given = (
            (self.labels, self.labels_collection),
            (self.predictions, self.predictions_collection),
        )
        defaults = [([name], [name]) for name in ("labels", "predictions")]
        return [each if any(each) else default for each, default in zip(given, defaults)]

    def _look(self, last: float, is_final: bool) -> Finding | None:
        collections.deque(self._new_labels(last), maxlen=0)
        pairs = self._latest_pairs() if is_final else collections.Counter()
        for guess, total in _totals(pairs, 1).items():
            self._has_judged = True
            others = {t: count for (t, g), count in pairs.items() if g == guess and t != guess}
            other = max(others, key=others.__getitem__, default=guess)
            right, wrong = pairs[guess, guess] / total, others.get(other, 0) / total
            if right < self.min_diag or wrong > self.max_off_diag:
                return self._about_predictions(
                    f"Of the latest {total} predictions of class {guess}, {right:.0%} were right "
                    f"and {wrong:.0%} were really class {other}. Look at the labels of those two, "
                    "and try more examples of them."
                )
        return None
