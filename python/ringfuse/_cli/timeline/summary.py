"""Adds up where each rank's time went. Times are in microseconds."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from .reader import Event


@dataclass
class Total:
    count: int = 0
    time: float = 0.0
    bytes: int = 0
    tensors: int = 0

    def add(self, time: float, size: int = 0, tensors: int = 0) -> None:
        self.count += 1
        self.time += time
        self.bytes += size
        self.tensors += tensors


def _totals() -> defaultdict[str, Total]:
    return defaultdict(Total)


@dataclass
class RankSummary:
    duration: float = 0.0
    waiting: Total = field(default_factory=Total)
    spans: defaultdict[str, Total] = field(default_factory=_totals)
    transfers: defaultdict[str, Total] = field(default_factory=_totals)
    operations: defaultdict[str, Total] = field(default_factory=_totals)
    unfinished: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    cut: str | None = None


def summarise(events: list[Event]) -> RankSummary:
    """Of one rank's events."""
    summary = RankSummary()
    timed = [event for event in events if event["ph"] != "M"]
    if timed:
        last = max(event["ts"] + event.get("dur", 0) for event in timed)
        summary.duration = last - min(event["ts"] for event in timed)
    open_spans: defaultdict[int, list[Event]] = defaultdict(list)
    unfinished: list[Event] = []
    for event in timed:
        args = event.get("args", {})
        if event["ph"] == "B":
            open_spans[event["tid"]].append(event)
        elif event["ph"] == "E" and open_spans[event["tid"]]:
            begin = open_spans[event["tid"]].pop()
            if args.get("unfinished"):
                unfinished.append(begin)
            if begin["cat"] == "user":
                summary.spans[begin["name"]].add(event["ts"] - begin["ts"])
        else:
            _add(summary, event, args)
    unfinished += [begin for spans in open_spans.values() for begin in spans]
    if summary.cut is None:
        summary.unfinished = [begin.get("args", begin)["name"] for begin in unfinished]
    return summary


def _add(summary: RankSummary, event: Event, args: Event) -> None:
    if event["name"] == "WAIT_FOR_PEERS":
        summary.waiting.add(event["dur"])
    elif event["cat"] == "transfer":
        total = summary.transfers[f"{event['name']} {args['algorithm']}"]
        total.add(event["dur"], args["bytes"], len(args["tensors"]))
    elif event["cat"] == "operation":
        kind, unnamed, _ = args["name"].partition(".noname.")
        summary.operations[f"{kind} (unnamed)" if unnamed else kind].add(
            event["dur"], args["bytes"]
        )
    elif event["name"] == "ERROR":
        summary.errors.append(args["message"])
    elif event["name"] == "TIMELINE_CUT":
        summary.cut = args["reason"]
