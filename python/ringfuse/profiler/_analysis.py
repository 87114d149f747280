"""Runs rules on a profile in one pass over it, and ranks what they find."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ._format import Table
from ._profile import Profile
from ._ranks import block_sums
from ._rules._overall import metrics_of
from ._rules._ranks import CoreOversubscription
from ._rules._rule import NoData, Rule

_POINTS = 400


def thinned(times: Table, values: Table, points: int = _POINTS) -> tuple[Table, Table]:
    """The means of neighbours."""
    known = ~np.isnan(values)
    times, values = times[known], values[known]
    counts = block_sums(np.ones(len(times)), points)
    return block_sums(times, points) / counts, block_sums(values.astype("f8"), points) / counts


class Analysis:
    def __init__(self, run: str, groups: Sequence[Sequence[Rule]]) -> None:
        """The findings are weighed against each other within each group."""
        self.profile = profile = Profile(run)
        self.series: dict[str, dict[str, tuple[Table, Table]]] = {}  # By metric, and by host.
        rules = [rule for group in groups for rule in group]
        for host in profile.hosts():
            for metric, values in metrics_of(host).items():
                self.series.setdefault(metric, {})[host.name] = thinned(host.times, values)
            for rule in rules:
                rule.see(host, profile)
        for rule in rules:
            try:
                rule.finding = rule.judge(profile)
            except NoData as lack:
                rule.lack = str(lack)
        for group in groups:
            _weigh(group)


def _weigh(rules: Sequence[Rule]) -> None:
    """Counts no second twice, as far as that can be told."""
    found = {rule: rule.finding for rule in rules if rule.finding}
    crowded = [rule for rule in found if isinstance(rule, CoreOversubscription)]
    # Queuing for a core stretches every wait, so that they seem to be causes of their own.
    kept = 1 - crowded[0].details["percent_of_time"] / 100 if crowded else 1
    explained = 0.0
    for rule, finding in sorted(found.items(), key=lambda item: item[0]._IS_SYMPTOM):
        seconds = finding.seconds * (kept if rule._IS_STRETCHED else 1)
        if rule._IS_SYMPTOM:
            seconds = max(0, seconds - explained)
        elif rule._IS_STRETCHED or rule in crowded:
            explained += seconds
        rule.finding = finding._replace(seconds=seconds)


def ranked(rules: Sequence[Rule]) -> list[Rule]:
    """Those that fired, the costliest first, and then the others."""
    return sorted(rules, key=lambda rule: -rule.finding.seconds if rule.finding else 1)
