"""What one rank has recorded, summed up."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ._format import BUCKET, OF_GPUS, PHASES, SLICE, SUMMED, Kind, Table, checked

EVALUATION = "evaluation"
OWN_PHASES = (*PHASES[:5], EVALUATION)  # Those in which a rank waits for no other.
ALL_PHASES = (*OWN_PHASES, *PHASES[5:])
_POINTS = 200


def duration_of(rows: Table) -> Table:
    total: Table = np.sum([rows[phase] for phase in PHASES], axis=0)
    return total


def block_sums(values: Table, blocks: int) -> Table:
    """Of at most that many runs of neighbours, all but the last of one length."""
    starts = np.arange(0, len(values), max(1, math.ceil(len(values) / blocks)))
    return np.add.reduceat(values, starts) if len(values) else values


def _with_all_columns(stored: Table) -> Table:
    slices = np.zeros(len(stored), SLICE)
    for name in SLICE.names or ():
        if name in (stored.dtype.names or ()) or name not in OF_GPUS:
            slices[name] = stored[name]
    return slices


class Durations(NamedTuple):
    """A histogram of steps, in ascending order."""

    seconds: Table
    counts: Table

    def mean(self) -> float:
        return float(np.average(self.seconds, weights=self.counts))

    def deviation(self) -> float:
        return math.sqrt(np.average((self.seconds - self.mean()) ** 2, weights=self.counts))

    def percentile(self, percent: float) -> float:
        reached = np.cumsum(self.counts)
        return float(self.seconds[np.searchsorted(reached, reached[-1] * percent / 100)])


class Rank:
    """`sums` are of its usual steps. With no steps, they are of the time of its collectives."""

    def __init__(self, header: dict[str, Any], slices: Table) -> None:
        checked(header, rank=int, ranks=int, cores=int, host=str, closed=bool, notes=list)
        checked(header, durations=dict, imports=(int, float), first_pass=(int, float, type(None)))
        self.about = header
        self.number: int = header["rank"]
        self.host: str = header["host"]
        self.durations = {
            mode: Durations(np.exp(BUCKET * pairs[:, 0]), pairs[:, 1])
            for mode, counts in header["durations"].items()
            if len(pairs := np.array(sorted((int(key), count) for key, count in counts.items())))
        }
        slices = _with_all_columns(slices)
        of = {kind: slices[slices["kind"] == kind] for kind in Kind}
        stepped, early = slices[slices["kind"] >= Kind.TRAIN], of[Kind.UNDIVIDED]
        if len(stepped):
            main = of[Kind.TRAIN] if len(of[Kind.TRAIN]) else of[Kind.EVAL]
            loop, self.loop_began = stepped, header.get("first_pass")
        else:
            active = np.flatnonzero(early["transfers"])
            main = loop = early[active[0] : active[-1] + 1] if len(active) else early[:0]
            early = early[: active[0]] if len(active) else early
            self.loop_began = float(loop["begin"][0]) if len(loop) else None
        self.loop_ended = float(loop["end"].max()) if len(loop) else None
        self.waited_at_start = header["joining"] + float(early["waiting"].sum())
        self.steps = int(main["steps"].sum())
        self.sums = {name: float(main[name].sum()) for name in (*SUMMED, "running", "queued")}
        self.sums[EVALUATION] = 0.0
        for name in SLICE.names[4:] if len(of[Kind.TRAIN]) else ():  # type: ignore[index]
            self.sums[EVALUATION if name in PHASES[1:5] else name] += float(
                of[Kind.EVAL][name].sum()
            )
        self.seconds = sum(self.sums[phase] for phase in ALL_PHASES)
        self.by_mode = {kind.name: float(duration_of(of[kind]).sum()) for kind in Kind}
        counted = main[main["steps"] > 0]
        steps, ends = (block_sums(counted["steps"] * each, _POINTS) for each in (1, counted["end"]))
        self.history = ends / steps, block_sums(duration_of(counted), _POINTS) / steps

    def share(self, *names: str) -> float:
        return sum(self.sums[name] for name in names) / (self.seconds or 1)

    def amount(self, share: float) -> str:
        """That share of the time, in words."""
        if not self.steps:
            return f"{1000 * share:.0f} ms a second"
        return f"{in_words(share * self.seconds / self.steps)} a step"


def in_words(seconds: float) -> str:
    for unit, size, least in (("h", 3600, 5400), ("min", 60, 120), ("s", 1, 0.9995)):
        if seconds >= least:
            return f"{seconds / size:.3g} {unit}"
    return f"{1000 * seconds:.3g} ms"
