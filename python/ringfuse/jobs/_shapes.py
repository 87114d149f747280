"""Compares a burst's files with stored ones: a script does not say which make up a checkpoint."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .._storage.disk import PlainStamp

# Notes and settings vary by this much, and so do compressed weights.
_SLACK_BYTES = 4096
_SLACK_SHARE = 0.01


class StoredFile(NamedTuple):
    size: int
    generation: int = 0  # Counts the bursts. Files that were restored have none, and no host.
    host: str = ""
    stamp: PlainStamp | None = None


def pattern_of(name: str) -> str:
    """Equal for the shards of a checkpoint, and for the same file of successive ones."""
    return re.sub(r"\d+", "0", name)


def _by_pattern(stored: Mapping[str, StoredFile]) -> dict[str, list[StoredFile]]:
    groups = collections.defaultdict(list)
    for name, file in stored.items():
        groups[pattern_of(name)].append(file)
    return groups


def has_shrunk(sizes: Mapping[str, int], stored: Mapping[str, StoredFile]) -> bool:
    """An exception closes the file that it cuts short, which leaves no other sign."""
    groups = _by_pattern(stored) if sizes else {}
    for name, size in sizes.items():
        earlier = [stored[name]] if name in stored else groups.get(pattern_of(name), [])
        expected = min((file.size for file in earlier), default=0)
        if expected - size > max(_SLACK_BYTES, _SLACK_SHARE * expected):
            return True
    return False


def lacks_shards(names: Collection[str], stored: Mapping[str, StoredFile]) -> bool:
    groups, rewritten = _by_pattern(stored), {pattern_of(name) for name in names if name in stored}
    for pattern, count in collections.Counter(map(pattern_of, names)).items():
        generations = [file.generation for file in groups.get(pattern, [])]
        latest = max(generations, default=0)
        # The restored files may be several checkpoints.
        if (latest or pattern in rewritten) and count < generations.count(latest):
            return True
    return False


def supersedes(newer: Mapping[str, StoredFile], removed: Mapping[str, StoredFile]) -> bool:
    """Whether the `newer` files are named like the `removed` ones, or have half their size."""
    largest = max(removed, key=lambda name: removed[name].size)
    newer_bytes, removed_bytes = (sum(f.size for f in each.values()) for each in (newer, removed))
    is_namesake = pattern_of(largest) in map(pattern_of, newer)
    return is_namesake or (bool(newer) and 2 * newer_bytes >= removed_bytes)
