"""The rules that only sum up, and never fire."""

from __future__ import annotations

import numpy as np

from .._format import Table
from .._profile import Host, Profile
from .._ranks import ALL_PHASES
from .._samples import BUSIEST_CORE, GPU, GPU_MEMORY
from ._rule import NoData, Rule

LEVELS = {"max": 100, "p99": 99, "p95": 95, "p50": 50, "min": 0}


def metrics_of(host: Host) -> dict[str, Table]:
    """With the mean of its GPUs in place of each."""
    metrics = {n: v for n, v in host.columns.items() if ":" not in n and n != BUSIEST_CORE}
    for dimension in (GPU, GPU_MEMORY):
        if len(each := np.array(list(host.gpus(dimension).values()))):
            with np.errstate(invalid="ignore"):
                metrics[dimension] = np.nansum(each, 0) / np.count_nonzero(~np.isnan(each), 0)
    return metrics


class OverallSystemUsage(Rule):
    """Gives the percentiles of each host's metrics."""

    def see(self, host: Host, profile: Profile) -> None:
        self.datapoints += len(host.times)
        self.details[host.name] = {
            name: dict(zip(LEVELS, np.percentile(known, list(LEVELS.values())).tolist()))
            for name, values in metrics_of(host).items()
            if len(known := values[~np.isnan(values)])
        }

    def judge(self, profile: Profile) -> None:
        if not self.details:
            raise NoData("no host has been sampled")


class OverallFrameworkMetrics(Rule):
    """Gives the time in each mode, phase and operator."""

    def judge(self, profile: Profile) -> None:
        if not (ranks := [rank for rank in profile.ranks if rank.seconds]):
            raise NoData("no rank has taken a step after warming up")
        self.datapoints = sum(rank.steps for rank in ranks)
        self.details = {
            "phases": {p: sum(rank.sums[p] for rank in ranks) / len(ranks) for p in ALL_PHASES},
            "modes": {m: sum(r.by_mode[m] for r in ranks) / len(ranks) for m in ranks[0].by_mode},
            **{
                key: next((rank.about[key] for rank in ranks if rank.about.get(key)), [])
                for key in ("operators", "functions")
            },
        }
