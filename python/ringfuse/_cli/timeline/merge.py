"""Joins the parts that a killed run left behind."""

from __future__ import annotations

import glob
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .reader import Timeline, read_timeline


@dataclass
class Merged:
    timeline: Timeline
    joined: list[Path]
    skipped: list[str]  # Why, for each part that was left alone.


def parts_beside(path: Path) -> list[Path]:
    return sorted(path.parent.glob(glob.escape(path.name) + ".rank[0-9]*"))


def merge(path: Path, extra_parts: Sequence[Path] = ()) -> Merged:
    """Rewrites `path` as a valid trace with its run's parts in it, then removes those beside it."""
    merged = Merged(read_timeline(path), [], [])
    by_rank, beside = merged.timeline.events_by_rank, parts_beside(path)
    for part_path in [*beside, *extra_parts]:
        try:
            part = read_timeline(part_path)
            if part.run != merged.timeline.run:
                raise ValueError(f"{part_path} is from another run")
        except ValueError as error:
            merged.skipped.append(str(error))
            continue
        # The kill may have come while this very part was being copied into the file.
        for rank, events in part.events_by_rank.items():
            by_rank[rank] = max(events, by_rank.get(rank, []), key=len)
        merged.joined.append(part_path)

    lines = (
        json.dumps(event, separators=(",", ":"))
        for rank in sorted(by_rank)
        for event in by_rank[rank]
    )
    draft = path.with_name(path.name + ".merging")
    draft.write_text("[\n" + ",\n".join(lines) + "]")
    draft.replace(path)
    for part_path in set(merged.joined).intersection(beside):
        part_path.unlink()
    return merged
