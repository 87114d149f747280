"""One Chrome trace of all hosts and ranks, on the clock of the lowest rank's host."""

from __future__ import annotations

import collections
import json
import statistics
from collections.abc import Iterator, Sequence

from .._base.documents import FORMAT_VERSION
from ._charts import METRICS
from ._events import COLLECTIVES, LOADER, STEPS, Event
from ._profile import Profile
from ._readers import AlgorithmMetricsReader
from ._rules._overall import metrics_of

_ROWS = {STEPS: "steps", COLLECTIVES: "collectives", LOADER: "loader"}
_FIRST_HOST = 1_000_000  # Hosts are processes of the trace too, after the ranks.
_USUAL_SECONDS = 300


def clock_offsets(events: Sequence[Event]) -> dict[str, int]:
    """How far each host's clock is ahead. A round of agreement ends on all ranks at once."""
    rounds: dict[int, dict[int, tuple[str, int]]] = collections.defaultdict(dict)
    for each in events:
        if "round" in (args := each["args"]):
            rounds[args["round"]][each["pid"]] = each["host"], args["agreed"]
    lowest = min((min(ranks) for ranks in rounds.values()), default=0)
    leads = collections.defaultdict(list)
    for ranks in rounds.values():
        for host, time in ranks.values() if lowest in ranks else ():
            leads[host].append(time - ranks[lowest][1] if host != ranks[lowest][0] else 0)
    return {host: round(statistics.median(each)) for host, each in leads.items()}


def _name(kind: str, process: int, row: int, name: str) -> Event:
    return {"name": f"{kind}_name", "ph": "M", "pid": process, "tid": row, "args": {"name": name}}


def _merged(profile: Profile, begin: float, end: float) -> Iterator[Event]:
    events = list(AlgorithmMetricsReader(profile.uri)._events(1e6 * begin, 1e6 * end))
    offsets, zero = clock_offsets(events), round(1e6 * profile.began)
    for rank, host in sorted({(each["pid"], each["host"]) for each in events}):
        yield _name("process", rank, 0, f"rank {rank} on {host}")
    for rank, row in sorted({(each["pid"], each["tid"]) for each in events}):
        yield _name("thread", rank, row, _ROWS.get(row, f"operators {row}"))
    for each in events:
        each["ts"] -= zero + offsets.get(each.pop("host"), 0)
        each["args"].pop("agreed", None)
        yield each
    for process, whole in enumerate(profile.hosts(), _FIRST_HOST):
        part = whole.between(begin, end)
        yield _name("process", process, 0, f"host {part.name}")
        times = (1e6 * part.times).round() - zero - offsets.get(part.name, 0)
        for metric, values in metrics_of(part).items():
            counter = {"name": "{} ({})".format(*METRICS[metric]), "ph": "C", "pid": process}
            for time, value in zip(times.tolist(), values.tolist()):
                if value == value:
                    yield {**counter, "ts": int(time), "args": {"value": round(value, 1)}}


def merged_trace(profile: Profile, span: tuple[float, float] | None) -> Iterator[bytes]:
    """`span` is in seconds of the run. By default it ends five minutes after the first step."""
    first = profile.loop_began or profile.began
    begin, end = (
        (profile.began + span[0], profile.began + span[1])
        if span
        else (first - _USUAL_SECONDS, first + _USUAL_SECONDS)
    )
    about = {"version": FORMAT_VERSION, "began": profile.began}
    yield f'{{"otherData": {json.dumps(about)}, "traceEvents": ['.encode()
    lines = map(json.dumps, _merged(profile, begin, end))
    yield ",\n".join(lines).encode()
    yield b"]}\n"
