"""Runs rules that are given by name and parameters, as `ringfuse debug` and jobs have them."""

from __future__ import annotations

import math
import os
import re
import runpy
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .._base.spelling import nearest
from .._rules.verdict import Parameters, Verdict
from .._storage.runs import location
from .._storage.store import Store
from . import rules
from .rules._actions import parse_actions
from .rules._built_in import BuiltIn
from .rules._rule import SECONDS_BETWEEN_LOOKS, Rule
from .trials import Trial

BUILT_IN: dict[str, type[BuiltIn]] = {
    name: kind
    for name in rules.__all__
    if isinstance(kind := getattr(rules, name), type) and issubclass(kind, BuiltIn)
}
_OF_XGBOOST = ("FeatureImportanceOverweight", "TreeDepth", "CreateXgboostReport")
_OTHER_TRIAL = re.compile(r"other_trials?(_\d+)?")
_RESERVED = ("rule_to_invoke", "source_s3_uri", "action_json")


def survey() -> dict[str, Parameters]:
    """Every rule that can do without parameters of the user's."""
    return {
        name: {"rule_to_invoke": name, **kind._IN_SURVEY}
        for name, kind in BUILT_IN.items()
        if kind._IN_SURVEY is not None
    }


def _load(name: str, source: str) -> type[Rule]:
    with tempfile.TemporaryDirectory() as folder:
        uri = location("source_s3_uri", source)
        (path := Path(folder, "rule.py")).write_bytes(Store().read_at_once(uri))
        kind = runpy.run_path(str(path)).get(name)
    if not (isinstance(kind, type) and issubclass(kind, Rule)):
        raise ValueError(f"{source} has no subclass of Rule that is called {name}")
    return kind


def make_rule(parameters: Parameters, trial: Trial) -> Rule:
    """It reads no run. A `ValueError` says what is wrong with the parameters."""
    if not (name := parameters.get("rule_to_invoke")):
        raise ValueError("rule_to_invoke is required")
    others = [Trial(uri) for key, uri in sorted(parameters.items()) if _OTHER_TRIAL.fullmatch(key)]
    own = {
        k: v for k, v in parameters.items() if k not in _RESERVED and not _OTHER_TRIAL.fullmatch(k)
    }
    if source := parameters.get("source_s3_uri"):
        kind = _load(name, source)
    elif name in _OF_XGBOOST:
        raise ValueError(f"{name} is for XGBoost, which Ringfuse's debugger does not capture")
    elif name in BUILT_IN:
        kind = BUILT_IN[name]
    else:
        raise ValueError(f"there is no built-in rule {name}{nearest(name, BUILT_IN)}")
    rule = kind(trial, **own, **({"other_trials": others} if others else {}))  # type: ignore[arg-type]
    rule._actions += parse_actions(parameters.get("action_json"))
    return rule


def needs_of(parameters: Parameters) -> Mapping[str, Parameters]:
    """The collections that a rule needs. It checks the parameters, but runs no user's code."""
    if parameters.get("source_s3_uri") and parameters.get("rule_to_invoke"):
        parse_actions(parameters.get("action_json"))
        return {}
    rule = make_rule(parameters, Trial(os.devnull))
    return rule._needed() if isinstance(rule, BuiltIn) else {}


def _verdict(name: str, rule: Rule, is_final: bool) -> Verdict | None:
    try:
        with rule.base_trial._still():
            for finding in rule._advance(math.inf, is_final):
                step, message, tensor, rank = rule._act(finding)
                return Verdict(name, "IssuesFound", step, rank, tensor, message)
    except Exception as error:
        if not is_final and isinstance(error, OSError) and isinstance(rule, BuiltIn):
            return None  # The store may come back.
        if not isinstance(rule, BuiltIn):
            traceback.print_exc()
        return Verdict(name, "Error", message=f"The rule failed: {type(error).__name__}: {error}")
    if not is_final:
        return None
    if rule._has_judged:
        return Verdict(name, "NoIssuesFound")
    lack = rule._lack if rule.base_trial._run.workers else "the run saved no tensors"
    return Verdict(name, "Error", message=f"No data: {lack}.")


def evaluate(trial: Trial, named: Mapping[str, Rule], follow: bool) -> Iterator[Verdict]:
    """Each rule's verdict, as soon as it has one. Without `follow`, what is there is all."""
    waiting, has_warned = dict(named), False
    trials: Sequence[Trial] = list({each: None for r in named.values() for each in r._trials()})
    while waiting:
        try:
            for each in trials:
                each._run.refresh(at_once=not follow)
        except OSError as error:
            if not follow:
                raise
            if not has_warned:
                print(f"ringfuse debugger: {error}. Trying again", file=sys.stderr)
            has_warned = True
        for name, rule in list(waiting.items()):
            if verdict := _verdict(name, rule, trial._run.has_ended or not follow):
                del waiting[name]
                yield verdict
        if waiting:
            time.sleep(SECONDS_BETWEEN_LOOKS)
