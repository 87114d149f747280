"""The profiler's rules. docs/profiler-rules.md describes them."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from ..._base.spelling import nearest
from ..._rules.parameters import kinds_of
from ._hosts import (
    BatchSize,
    CPUBottleneck,
    GPUMemoryIncrease,
    IOBottleneck,
    LoadBalancing,
    LowGPUUtilization,
)
from ._overall import OverallFrameworkMetrics, OverallSystemUsage
from ._ranks import CommunicationBound, CoreOversubscription, SmallCollectives, Straggler
from ._rule import Rule
from ._steps import Dataloader, MaxInitializationTime, StepOutlier

REPORT = "ProfilerReport"
BUILT_IN: dict[str, type[Rule]] = {
    kind.__name__: kind
    for kind in (
        *(Straggler, CommunicationBound, SmallCollectives, CoreOversubscription),
        *(Dataloader, MaxInitializationTime, StepOutlier),
        *(LowGPUUtilization, BatchSize, CPUBottleneck, IOBottleneck, LoadBalancing),
        *(GPUMemoryIncrease, OverallSystemUsage, OverallFrameworkMetrics),
    )
}


def _packed(text: str) -> dict[str, Any]:
    try:
        return dict(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(f"custom_rule_parameters must be a dict of values, not {text}") from None


def make_rules(parameters: Mapping[str, str]) -> list[Rule]:
    """One, or for ProfilerReport all. A `ValueError` says what is wrong with the parameters."""
    given: dict[str, Any] = dict(parameters)
    if (name := given.pop("rule_to_invoke", None)) in BUILT_IN:
        return [BUILT_IN[name](given)]
    if name != REPORT:
        raise ValueError(f"there is no profiler rule {name}{nearest(name, (REPORT, *BUILT_IN))}")
    given |= _packed(given.pop("custom_rule_parameters", None) or "{}")
    given.pop("opt_out_telemetry", None)  # There is none.
    shared = {"scan_interval_us": given.pop("scan_interval_us", None)}
    own = {rule: dict(shared) for rule in BUILT_IN}
    known = {
        f"{r}_{key}".lower(): (r, key) for r, kind in BUILT_IN.items() for key in kinds_of(kind)
    }
    for key, value in given.items():
        if str(key).lower() not in known:
            meant = nearest(key, map("_".join, known.values()))
            raise ValueError(f"{REPORT} has no parameter {key}{meant}")
        rule, parameter = known[key.lower()]
        own[rule][parameter] = value
    return [kind(own[rule]) for rule, kind in BUILT_IN.items()]
