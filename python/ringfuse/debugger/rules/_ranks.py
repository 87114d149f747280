"""The rules about the job as a whole. They read what every rank records, whatever the schedule."""

from __future__ import annotations

import collections
import json
import time
from typing import Any

from ..._rules.parameters import Patterns
from .._reader import Worker
from ._actions import stop_action
from ._built_in import BuiltIn, matches
from ._rule import Finding

_SECONDS_FOR_PEERS = 10


def _ranks(numbers: list[int]) -> str:
    shown = ", ".join(map(str, numbers[:8])) + (
        f" and {len(numbers) - 8} more" * (len(numbers) > 8)
    )
    return f"rank {shown}" if len(numbers) == 1 else f"ranks {shown}"


class StalledTrainingRule(BuiltIn):
    """No step has begun for `threshold` seconds."""

    threshold: float = 1800
    stop_training_on_fire: bool = False
    training_job_name_prefix: str | None = None

    _LACK = "no step has begun"

    def _prepare(self) -> None:
        self._since = time.time()
        if self.stop_training_on_fire:
            self._actions.append(stop_action(self.training_job_name_prefix))

    def _look(self, last: float, is_final: bool) -> Finding | None:
        # One rank may rightly wait while another evaluates, so any rank's step counts.
        marks = sorted(
            (when, step) for w in self._run.workers.values() for step, when in w.progress
        )
        self._has_judged = bool(marks)
        if not self._run.has_ended and (marks or not is_final):
            marks = [*(marks or [(self._since, 0)]), (time.time(), 0)]
        for (before, step), (after, _) in zip(marks, marks[1:]):
            if after - before > self.threshold and self._next_step <= step <= last:
                return Finding(
                    step,
                    f"No step began for {after - before:.0f} s after step {step}. Look in the log "
                    "for a rank that has died or waits for its peers, or a loader that hangs.",
                )
        return None


class NonFiniteSource(BuiltIn):
    """Names the rank, tensor and step that first brought a NaN or an infinity into an allreduce."""

    _LACK = "no allreduce of Ringfuse's was watched"

    def _prepare(self) -> None:
        self._first_seen: float | None = None

    def _look(self, last: float, is_final: bool) -> Finding | None:
        workers = self._run.workers.values()
        self._has_judged = any(note["watches"] for w in workers for note in w.notes["watches"])
        events = {w.rank: note["non_finite"] for w in workers for note in w.notes["non_finite"]}
        if not events:
            return None
        # The report of a rank that was only infected may arrive before that of the source.
        self._first_seen = self._first_seen or time.monotonic()
        has_waited = time.monotonic() - self._first_seen > _SECONDS_FOR_PEERS
        if not (is_final or has_waited or len(events) == self._run.size):
            return None
        first = min(event["order"] for event in events.values())
        ranks = [rank for rank, event in events.items() if event["order"] == first]
        if (event := events[ranks[0]])["at"] > last:
            return None
        tensor = event["tensor"] or f"unnamed operation {first[1]} of the step"
        if len(ranks) == self._run.size:
            advice = "Every rank did so at once, so try a lower learning rate or gradient clipping."
        else:
            advice = "The other ranks' values were finite, so look at that batch, and at that host."
        who = _ranks(ranks).capitalize()
        message = f"{who} brought {event['value']} into an allreduce, in {tensor}. {advice}"
        return Finding(event["at"], message, tensor, ranks[0])


class ReplicaDivergence(BuiltIn):
    """Names the first trained parameter whose bits differ between ranks."""

    tensor_regex: Patterns = (".",)

    _LACK = "no two ranks have compared their weights, which they first do at training step 2"

    def _prepare(self) -> None:
        self._unmatched = collections.defaultdict[str, dict[Worker, Any]](dict)

    def _look(self, last: float, is_final: bool) -> Finding | None:
        for worker in self._run.workers.values():
            for note in worker.notes["digests"][self._places.get(worker, 0) :]:
                if note["at"] <= last:
                    self._places[worker] = self._places.get(worker, 0) + 1
                    key = json.dumps([note["key"], [each[:2] for each in note["digests"]]])
                    self._unmatched[key][worker] = note
        for key, notes in sorted(self._unmatched.items(), key=lambda item: _order(item[1])):
            group = next(iter(notes.values()))["key"][2]
            if is_final or len(notes) >= (len(group) if group else self._run.size):
                del self._unmatched[key]
                if len(notes) > 1 and (finding := self._compare(notes)):
                    return finding
        return None

    def _compare(self, notes: dict[Worker, Any]) -> Finding | None:
        workers = sorted(notes, key=lambda worker: worker.rank)
        for digests in zip(*(notes[worker]["digests"] for worker in workers)):
            name, _, _, _ = digests[0]
            if not matches(workers[0], name, self.tensor_regex, ()):
                continue
            self._has_judged = True
            checksums = [each[2] for each in digests]
            usual = checksums.index(collections.Counter(checksums).most_common(1)[0][0])
            if odd := [i for i, checksum in enumerate(checksums) if checksum != checksums[usual]]:
                norms = " and ".join(f"{float(digests[i][3]):.9g}" for i in (odd[0], usual))
                message = (
                    f"{name} on {_ranks([workers[i].rank for i in odd])} differs from rank "
                    f"{workers[usual].rank}'s: the norms are {norms}. See that the weights and "
                    "the optimizer's state are broadcast at the start, that this gradient is "
                    "averaged, and that all ranks have the same learning rate."
                )
                return Finding(notes[workers[0]]["at"], message, name, workers[odd[0]].rank)
        return None


def _order(notes: dict[Worker, Any]) -> Any:
    return next(iter(notes.values()))["key"][:2]
