"""What the built-in rules share: their parameters, and their way through the saved steps."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from ..._rules.modes import modes
from ..._rules.parameters import Patterns, Words, set_parameters
from .._reader import Layout, Record, Run, Saved, Worker
from ..trials import Trial
from ._rule import Finding, Rule


class BuiltIn(Rule):
    """A subclass's annotated attributes are its parameters."""

    _LACK: ClassVar[str] = ""  # Why it may have had nothing to judge.
    _COLLECTIONS: ClassVar[Mapping[str, Mapping[str, str]]] = {}  # That a job saves for it.
    _IN_SURVEY: ClassVar[Mapping[str, str] | None] = {}  # Its parameters in `ringfuse debug`.

    def __init__(
        self,
        base_trial: Trial,
        *values: Any,
        action_str: str | None = None,
        other_trials: Iterable[Trial] | None = None,
        **named: Any,
    ) -> None:
        super().__init__(base_trial, action_str, other_trials)
        set_parameters(self, values, named)
        self._lack = self._LACK
        self._finding: Finding | None = None
        self._places: dict[Worker, int] = {}
        self._prepare()

    def invoke_at_step(self, step: int) -> bool:
        """Whether the rule has fired by this step."""
        trial = self.base_trial
        is_final = trial.loaded_all_steps and step >= trial._last_complete(modes.GLOBAL)
        list(self._advance(math.inf if is_final else step, is_final))
        return self._finding is not None and (is_final or self._finding.step <= step)

    def _prepare(self) -> None:
        """Checks the parameters together, and sets up the rule's state."""

    def _look(self, last: float, is_final: bool) -> Finding | None:
        raise NotImplementedError

    def _judge(self, step: int) -> Finding | None:
        return self._finding if self.invoke_at_step(step) else None

    def _advance(self, last: float, is_final: bool) -> Iterator[Finding]:
        if self._finding is None:
            with np.errstate(all="ignore"):  # A sick run's values are often not finite.
                self._finding = self._look(last, is_final)
            if self._finding:
                yield self._finding

    def _needed(self) -> Mapping[str, Mapping[str, str]]:
        return self._COLLECTIONS

    @property
    def _run(self) -> Run:
        return self.base_trial._run

    def _new_records(self, worker: Worker, last: float) -> Iterator[Record]:
        while (place := self._places.get(worker, 0)) < len(worker.records):
            if (record := worker.records[place]).step > last:
                return
            self._places[worker] = place + 1
            if record.step >= self._next_step:
                yield record


def matches(worker: Worker, name: str, patterns: Iterable[str], collections: Iterable[str]) -> bool:
    described = worker.tensors.get(name, {})
    texts = [text for text in (name, described.get("role")) if text]
    is_member = not set(collections).isdisjoint(described.get("collections", ()))
    return is_member or any(re.search(pattern, text) for pattern in patterns for text in texts)


class EachTensor(BuiltIn):
    """Judges every saved value of the tensors that it selects, on every worker."""

    def _selection(self) -> tuple[Iterable[str], Iterable[str]]:
        """Patterns, and collections."""
        raise NotImplementedError

    def _check(self, saved: Saved) -> str | None:
        """The message, if the rule fires."""
        raise NotImplementedError

    def _look(self, last: float, is_final: bool) -> Finding | None:
        return earliest(self._look_at(worker, last) for worker in self._run.savers())

    def _look_at(self, worker: Worker, last: float) -> Finding | None:
        for saved in self._new_tensors(worker, last):
            if message := self._check(saved):
                return Finding(saved.record.step, message, saved.name, worker.rank)
        return None

    def _new_tensors(self, worker: Worker, last: float) -> Iterator[Saved]:
        selected: dict[Layout, list[str]] = {}
        for record in self._new_records(worker, last):
            if (layout := record.layout) not in selected:
                selected[layout] = [
                    n for n in layout.places if matches(worker, n, *self._selection())
                ]
            for name in selected[layout]:
                yield Saved(worker, record, name)


class Selecting(EachTensor):
    collection_names: Words = ()
    tensor_regex: Patterns = ()

    _UNLESS_CHOSEN: ClassVar[tuple[Patterns, Words]] = (), ()

    def _selection(self) -> tuple[Patterns, Words]:
        chosen = self.tensor_regex, self.collection_names
        return chosen if any(chosen) else self._UNLESS_CHOSEN

    def _needed(self) -> Mapping[str, Mapping[str, str]]:
        return {**self._COLLECTIONS, **{name: {} for name in self.collection_names}}

    def _require_choice(self) -> None:
        if not any(self._selection()):
            raise ValueError(f"{self.rule_name} needs collection_names or tensor_regex")


def earliest(findings: Iterable[Finding | None]) -> Finding | None:
    return min(filter(None, findings), key=lambda finding: finding.step, default=None)
