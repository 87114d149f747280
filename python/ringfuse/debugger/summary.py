"""A run at a glance: what the rules find in it, and its losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._rules.verdict import Verdict
from ._evaluation import evaluate, make_rule, survey
from .trials import Trial

__all__ = ["Summary", "summarize"]


class Summary(NamedTuple):
    verdicts: list[Verdict]
    # The first worker's steps and values, by a name such as "loss (train)".
    losses: dict[str, tuple[Sequence[int], Sequence[float]]]


def summarize(path: str) -> Summary | None:
    """Runs every rule that needs no parameters. None if the run has saved nothing."""
    trial = Trial(path)
    if not (workers := trial._refreshed().workers):
        return None
    rules = {name: make_rule(parameters, trial) for name, parameters in survey().items()}
    losses = workers[min(workers)].losses
    return Summary(
        list(evaluate(trial, rules, follow=False)),
        {
            f"{name} ({mode.name.lower()})": (it.steps, it.values)
            for (name, mode), it in losses.items()
        },
    )
