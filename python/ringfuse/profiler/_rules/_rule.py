"""The base of the profiler's rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from ..._rules.parameters import Count, kinds_of, set_parameters
from ..._rules.verdict import Verdict
from .._profile import Host, Profile
from .._ranks import Rank

_FEWEST_STEPS = 10
_FEWEST_SECONDS = 0.2


class NoData(Exception):
    """Says what a rule lacks."""


class Finding(NamedTuple):
    cause: str  # One sentence.
    evidence: str
    advice: str
    seconds: float  # That it has cost.
    rank: int | None = None
    violations: int = 1


class Rule:
    """A subclass's annotated attributes are its parameters, and its docstring says what it does."""

    scan_interval_us: Count = 60_000_000

    # An idle device costs only the time that no other finding explains.
    _IS_SYMPTOM: ClassVar[bool] = False
    _IS_STRETCHED: ClassVar[bool] = False  # Whether a lack of cores makes its cost seem larger.

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        set_parameters(self, (), parameters)
        self.name = type(self).__name__
        self.finding: Finding | None = None
        self.lack: str | None = None
        self.datapoints = 0
        self.details: dict[str, Any] = {}

    def see(self, host: Host, profile: Profile) -> None:
        """Each host comes by once, before `judge`."""

    def judge(self, profile: Profile) -> Finding | None:
        raise NotImplementedError

    def verdict(self) -> Verdict:
        if found := self.finding:
            message = f"{found.cause} {found.evidence} {found.advice}"
            return Verdict(self.name, "IssuesFound", rank=found.rank, message=message)
        if self.lack:
            return Verdict(self.name, "Error", message=f"No data: {self.lack}.")
        return Verdict(self.name, "NoIssuesFound")

    def parameters(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in kinds_of(type(self))}
        return {name: getattr(value, "name", value) for name, value in values.items()}

    def as_json(self) -> dict[str, Any]:
        """As SageMaker's `profiler-reports/<Rule>.json` has it."""
        found = self.finding
        about = {"message": self.verdict().message, "seconds": found.seconds} if found else {}
        return {
            "RuleTriggered": int(found is not None),
            "Violations": found.violations if found else 0,
            "Datapoints": self.datapoints,
            "Details": {**self.details, **about},
            "RuleParameters": "".join(f"{k}:{v}\n" for k, v in self.parameters().items()),
        }

    def _steady_ranks(self, profile: Profile) -> list[Rank]:
        ranks = [
            rank
            for rank in profile.ranks
            if rank.seconds >= _FEWEST_SECONDS and not 0 < rank.steps < _FEWEST_STEPS
        ]
        if not ranks:
            raise NoData(f"no rank has taken {_FEWEST_STEPS} steps after warming up")
        self.datapoints = int(sum(rank.steps or rank.sums["transfers"] for rank in ranks))
        return ranks


def percent(share: float) -> str:
    return f"{100 * share:.0f}%"
