"""The rules on each rank's own steps."""

from __future__ import annotations

import collections
import statistics

from ..._rules.modes import modes
from .._profile import Profile
from .._ranks import Rank, in_words
from ._rule import Finding, NoData, Rule, percent

_SHORTEST_LOAD_SECONDS = 0.002  # Calling a graph takes about half of this, and counts as data.
_LONG_START_SECONDS = 10
_LONG_START_SHARE = 0.3
_FEWEST_DURATIONS = 100


class Dataloader(Rule):
    """Training waits for its data, or the loaders have far more processes than there are cores."""

    min_threshold: float = 70
    max_threshold: float = 200
    threshold: float = 20

    _IS_STRETCHED = True

    def judge(self, profile: Profile) -> Finding | None:
        ranks = sorted(self._steady_ranks(profile), key=lambda rank: -rank.share("data"))
        if not (worst := ranks[0]).sums["data"]:
            raise NoData('no DataLoader, tf.data iterator or span("data") was seen')
        workers = collections.Counter[str]()
        for rank in ranks:
            workers[rank.host] += rank.about.get("loader_workers", 0)
        lost = worst.share("data")
        self.details = {"percent": 100 * lost, "workers": dict(workers)}
        if (
            100 * lost >= self.threshold
            and worst.sums["data"] >= _SHORTEST_LOAD_SECONDS * worst.steps
        ):
            usual = statistics.median(rank.share("data") for rank in ranks[1:] or ranks)
            return self._slow(worst, workers[worst.host], lost > 2 * usual or len(ranks) == 1)
        for rank in ranks:
            if 100 * workers[rank.host] > self.max_threshold * (cores := rank.about["cores"]):
                return Finding(
                    f"{rank.host} has {workers[rank.host]} loader processes for {cores} cores.",
                    f"Training waits for data for {percent(rank.share('data'))} of the time.",
                    "Lower num_workers, which counts for each rank.",
                    rank.sums["data"],
                )
        return None

    def _slow(self, rank: Rank, workers: int, is_alone: bool) -> Finding:
        lost, cores = rank.share("data"), rank.about["cores"]
        evidence, advice = f"That is {rank.amount(lost)}.", "Make the work on each example cheaper."
        if "loader_workers" not in rank.about:
            advice = (
                "Load in parallel and ahead, as with num_parallel_calls and prefetch in tf.data."
            )
        else:
            evidence += f" The loaders on {rank.host} have {workers} workers, for {cores} cores."
            if 100 * workers < self.min_threshold * cores:
                advice = "Raise the DataLoader's num_workers, and set persistent_workers."
        who = f"Rank {rank.number} on {rank.host}" if is_alone else "Training"
        cause = f"{who} waits for data for {percent(lost)} of the time."
        return Finding(
            cause, evidence, advice, rank.sums["data"], rank.number if is_alone else None
        )


class MaxInitializationTime(Rule):
    """The first step comes very late, or after a large part of the whole job."""

    threshold: float = 20

    def judge(self, profile: Profile) -> Finding | None:
        if profile.is_empty or profile.ended < profile.began:
            raise NoData("nothing has been recorded")
        start = (profile.loop_began or profile.ended) - profile.began
        self.datapoints, self.details = 1, {"seconds_to_first_step": start}
        advice = "Cache what it downloads or prepares, and load data as it is needed."
        if not profile.loop_began:
            if start <= 60 * self.threshold:
                raise NoData("no step has begun")
            evidence = "The script may hang, or take its steps in a way that is not seen."
            return Finding(f"No step has begun in {in_words(start)}.", evidence, advice, start)
        own = {
            rank: rank.loop_began - profile.began - rank.waited_at_start - rank.about["imports"]
            for rank in profile.ranks
            if rank.loop_began
        }
        slowest, *others = sorted(own, key=lambda rank: -own[rank])
        imports, whole = slowest.about["imports"], profile.ended - profile.began
        is_long = start - imports > max(_LONG_START_SECONDS, _LONG_START_SHARE * whole)
        if not is_long and start <= 60 * self.threshold:
            return None
        evidence = (
            f"Imports took {in_words(imports)}, and the script's own work "
            f"{in_words(max(0, own[slowest]))}"
        )
        ahead = own[slowest] - statistics.median(own[rank] for rank in others or [slowest])
        if is_alone := ahead > (start - imports) / 4:
            evidence += f" on rank {slowest.number}, {in_words(ahead)} more than on the others"
        return Finding(
            f"The first step came after {in_words(start)}, {percent(start / whole)} of the job.",
            f"{evidence}.",
            advice,
            start - imports,
            slowest.number if is_alone or not others else None,
        )


class StepOutlier(Rule):
    """Some steps take far longer than the rest."""

    stddev: float = 3
    mode: modes | None = None
    n_outliers: int = 10
    threshold: float = 10

    _IS_SYMPTOM = True

    def judge(self, profile: Profile) -> Finding | None:
        findings = []
        wanted = None if self.mode in (None, modes.GLOBAL) else getattr(self.mode, "name", None)
        for rank in profile.ranks:
            for mode, steps in rank.durations.items():
                if steps.counts.sum() <= _FEWEST_DURATIONS or wanted not in (None, mode):
                    continue
                self.datapoints += int(steps.counts.sum())
                limit, usual = steps.mean() + self.stddev * steps.deviation(), steps.percentile(50)
                seconds, counts = (each[steps.seconds > limit] for each in steps)
                lost, count = float((seconds - usual) @ counts), int(counts.sum())
                if count > self.n_outliers and 100 * lost >= self.threshold * rank.seconds:
                    cause = f"{count} {mode} steps take over {in_words(limit)}."
                    evidence = (
                        f"On rank {rank.number} the usual step takes {in_words(usual)}, and the "
                        f"longest {in_words(seconds[-1])}."
                    )
                    advice = (
                        "Look for work that recurs, such as saving, logging or a loader's restart, "
                        "and for new shapes that make the model compile again."
                    )
                    finding = Finding(cause, evidence, advice, lost, violations=count)
                    findings.append(finding)
        if not self.datapoints:
            raise NoData(f"no rank has taken over {_FEWEST_DURATIONS} steps")
        return max(findings, key=lambda finding: finding.seconds, default=None)
