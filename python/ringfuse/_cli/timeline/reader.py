"""Reads timelines, whole or cut off by a kill."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._base.documents import check_version

Event = dict[str, Any]

_BETWEEN_EVENTS = re.compile(r"[\s,]*")


@dataclass
class Timeline:
    run: str
    ranks: int
    events_by_rank: dict[int, list[Event]]
    damaged: bool  # Whether the text broke off before the array's end.

    @property
    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self.ranks) if rank not in self.events_by_rank]


def _parse_events(text: str) -> tuple[list[Event], bool]:
    """The events of a JSON array up to the first that is torn, and whether any was."""
    events: list[Event] = []
    decoder, at = json.JSONDecoder(), 1
    while text.startswith("["):
        gap = _BETWEEN_EVENTS.match(text, at)
        assert gap is not None
        if text.startswith("]", gap.end()):
            return events, False
        try:
            event, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            break
        if not isinstance(event, dict) or not {"name", "ph", "pid"} <= event.keys():
            break
        events.append(event)
    return events, True


def read_timeline(path: Path) -> Timeline:
    events, damaged = _parse_events(path.read_text("utf-8-sig", errors="replace").lstrip())
    header = events[0].get("args") if events else None
    if not isinstance(header, dict) or "ringfuse_timeline_version" not in header:
        raise ValueError(f"{path} is not a Ringfuse timeline: it does not start with its header")
    check_version(path, header["ringfuse_timeline_version"])
    numbers = [header.get("ranks"), *(event["pid"] for event in events)]
    if "run" not in header or not all(isinstance(number, int) for number in numbers):
        raise ValueError(f"{path} is malformed: its run is missing, or a rank is not an integer")
    by_rank: dict[int, list[Event]] = {}
    for event in events:
        by_rank.setdefault(event["pid"], []).append(event)
    return Timeline(header["run"], header["ranks"], by_rank, damaged)
