"""A host's samples: as JSON lines, and as a table that is a hundred times quicker to read."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ._format import LATEST_TIME, Table

CPU, IO_WAIT = "CPUUtilization", "I/OWaitPercentage"
GPU, GPU_MEMORY = "GPUUtilization", "GPUMemoryUtilization"
MEMORY = "MemoryUsedPercent"
BUSIEST_CORE = "BusiestCore"
RATES = {
    "ReceiveBytesPerSecond": "network",
    "TransmitBytesPerSecond": "network",
    "IOPS": "i/o",
    "ReadThroughputInBytesPerSecond": "i/o",
    "WriteThroughputInBytesPerSecond": "i/o",
}
_ONE_SAMPLE_SECONDS = 0.02


class Reading(NamedTuple):
    type: str
    name: str
    dimension: str
    value: float


class SystemEvent(NamedTuple):
    type: str
    name: str
    dimension: str
    value: float
    node_id: str
    timestamp: float  # In seconds since the epoch.


_KEYS = ("Type", "Name", "Dimension", "Value", "NodeId", "Timestamp")


def as_lines(events: Iterable[SystemEvent]) -> bytes:
    return "".join(json.dumps(dict(zip(_KEYS, event))) + "\n" for event in events).encode()


def parse_lines(data: bytes) -> tuple[list[SystemEvent], int]:
    """Also counts the lines that are torn."""
    events, torn = [], 0
    for line in filter(bytes.strip, data.splitlines()):
        try:
            fields = json.loads(line)
            kind, name, dimension, value, node, when = map(fields.get, _KEYS)
            if not (
                math.isfinite(value := float(value)) and 0 < (when := float(when)) < LATEST_TIME
            ):
                raise ValueError
            events.append(
                SystemEvent(str(kind), str(name), str(dimension or ""), value, node, when)
            )
        except (ValueError, TypeError, AttributeError, OverflowError):
            torn += 1
    return events, torn


def samples_of(events: Iterable[SystemEvent]) -> Iterator[list[SystemEvent]]:
    """The readings that were taken together."""
    sample: list[SystemEvent] = []
    for event in sorted(events, key=lambda event: event.timestamp):
        if sample and event.timestamp - sample[0].timestamp > _ONE_SAMPLE_SECONDS:
            yield sample
            sample = []
        sample.append(event)
    if sample:
        yield sample


def _row(sample: Sequence[SystemEvent]) -> dict[str, float]:
    row, cores = {"time": sample[0].timestamp}, []
    for _, name, dimension, value, _, _ in sample:
        if dimension == CPU:
            cores.append(value)
        elif dimension == IO_WAIT:
            row[IO_WAIT] = max(row.get(IO_WAIT, 0), value)
        elif dimension in (GPU, GPU_MEMORY):
            row[f"{dimension}:{name}"] = value
        elif name == MEMORY or name in RATES:
            row[name] = row.get(name, 0) + value
    if cores:
        row[CPU], row[BUSIEST_CORE] = sum(cores) / len(cores), max(cores)
    return row


def table_of(events: Iterable[SystemEvent]) -> Table:
    """A row a sample, with the cores taken together. What a sample lacks is NaN."""
    rows = list(map(_row, samples_of(events)))
    names = sorted({"time"}.union(*rows))
    dtype = [
        (name, "<f8" if name == "time" else "<f4" if name in RATES else "<f2") for name in names
    ]
    return np.array([tuple(row.get(name, math.nan) for name in names) for row in rows], dtype)
