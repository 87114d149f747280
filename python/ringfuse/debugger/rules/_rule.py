"""The base of every rule, and the loop that runs one."""

from __future__ import annotations

import bisect
import logging
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._rules.modes import modes
from ..exceptions import (
    NoMoreData,
    RuleEvaluationConditionMet,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)
from ..trials import Trial
from ._actions import parse_actions, take

SECONDS_BETWEEN_LOOKS = 0.5
_MISSING = (StepUnavailable, TensorUnavailable, TensorUnavailableForStep)


class Finding(NamedTuple):
    step: int  # The global one.
    message: str  # The evidence, and what to try.
    tensor: str | None = None
    rank: int | None = None


class RequiredTensors:
    """The tensors that a rule has asked for at this step."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._added: dict[tuple[Trial, str], list[int]] = {}

    def add(
        self,
        name: str,
        steps: Iterable[int],
        trial: Trial | None = None,
        should_match_regex: bool = False,
    ) -> None:
        trial, steps = trial or self._trial, list(steps)
        for each in trial.tensor_names(regex=name) if should_match_regex else [name]:
            self._added.setdefault((trial, each), []).extend(steps)

    def get(self, trial: Trial | None = None) -> list[Any]:
        return [(trial or self._trial).tensor(name) for name in self.get_names(trial)]

    def get_names(self, trial: Trial | None = None) -> list[str]:
        return sorted(name for owner, name in self._added if owner is (trial or self._trial))

    def get_tensor_steps(self, name: str, trial: Trial | None = None) -> list[int]:
        return sorted(set(self._added[trial or self._trial, name]))


class Rule:
    """A subclass implements `invoke_at_step`. `action_str` is a job's `action_json`."""

    def __init__(
        self,
        base_trial: Trial,
        action_str: str | None = None,
        other_trials: Iterable[Trial] | None = None,
    ) -> None:
        if not isinstance(action_str, (str, type(None))):  # Before there were actions.
            action_str, other_trials = None, action_str
        self.base_trial = base_trial
        self.other_trials = None if other_trials is None else list(other_trials)
        self.rule_name = type(self).__name__
        self.logger = logging.getLogger("ringfuse.debugger")
        self.req_tensors = RequiredTensors(base_trial)
        self._actions = parse_actions(action_str)
        self._next_step = 0
        self._has_judged = False
        self._lack = "no step was saved"

    def set_required_tensors(self, step: int) -> None:
        """May add to `req_tensors`."""

    def invoke_at_step(self, step: int) -> bool:
        """Whether the rule fires at this global step."""
        raise NotImplementedError(f"{self.rule_name} does not implement invoke_at_step")

    def invoke(self, step: int) -> None:
        """Waits for the step. If the rule fires, takes its actions and raises."""
        for trial in self._trials():
            trial.wait_for_steps([step])
        if finding := self._judge(step):
            raise RuleEvaluationConditionMet(self.rule_name, step, self._act(finding).message)

    def _trials(self) -> list[Trial]:
        return [self.base_trial, *(self.other_trials or ())]

    def _judge(self, step: int) -> Finding | None:
        with self.base_trial._still():
            self.req_tensors = RequiredTensors(self.base_trial)
            self.set_required_tensors(step)
            fires = self.invoke_at_step(step)
        return Finding(step, f"{self.rule_name}'s condition held.") if fires else None

    def _advance(self, last: float, is_final: bool) -> Iterator[Finding]:
        """Judges what is there and is new, up to the step `last`. It never waits."""
        steps = self.base_trial.steps(show_incomplete_steps=is_final)
        for other in self._trials()[1:]:
            if not (is_final or other.loaded_all_steps):
                last = min(last, other._last_complete(modes.GLOBAL))
        for step in steps[bisect.bisect_left(steps, self._next_step) : bisect.bisect(steps, last)]:
            self._next_step = step + 1
            try:
                finding = self._judge(step)
            except _MISSING as error:
                self._lack = str(error)
                continue
            self._has_judged = True
            if finding:
                yield finding

    def _act(self, finding: Finding) -> Finding:
        reason = f"{self.rule_name} fired at step {finding.step}. {finding.message}"
        said = [take(action, reason) for action in self._actions]
        return finding._replace(message=" ".join([finding.message, *said]))


def invoke_rule(
    rule_obj: Rule, start_step: int = 0, end_step: int | None = None, raise_eval_cond: bool = False
) -> None:
    """Follows the run from `start_step` to before `end_step`. `NoMoreData` if it ends sooner."""
    trial, last = rule_obj.base_trial, math.inf if end_step is None else end_step - 1
    rule_obj._next_step = start_step or 0
    while True:
        has_ended, reached = trial.loaded_all_steps, trial._last_complete(modes.GLOBAL)
        for finding in rule_obj._advance(last, has_ended):
            message = rule_obj._act(finding).message
            fired = RuleEvaluationConditionMet(rule_obj.rule_name, finding.step, message)
            if raise_eval_cond:
                raise fired
            rule_obj.logger.warning("%s", fired)
        if reached >= last:
            return
        if has_ended:
            raise NoMoreData(f"the run has ended, and its last saved step is {reached}")
        time.sleep(SECONDS_BETWEEN_LOOKS)
