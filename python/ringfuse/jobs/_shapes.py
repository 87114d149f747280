"""Compares a burst's files with stored ones: a script does not say which make up a checkpoint."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Mapping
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


def missing_parts(names: Collection[str], stored: Collection[str]) -> int:
    """How many shards, or files of a numbered folder, all other checkpoints have beyond these."""
    # A folder may be added to, and its other files then stay.
    before, beside, missing = _sets(stored), _sets(set(stored) - set(names)), 0
    for kind, sets in _sets(names).items():
        if kind not in before:
            continue
        expected = set.intersection(*before[kind].values())
        if kind[1] is None:
            sets = {key: members | beside[kind].get(key, set()) for key, members in sets.items()}
        lacking = [len(expected - members) for members in sets.values() if members < expected]
        # A script that has gone on to the next folder has finished the first.
        if kind[1] is not None or len(lacking) == 1:
            missing += sum(lacking)
    return missing


def repeats(sizes: Mapping[str, int], stored: Mapping[str, StoredFile]) -> bool:
    """Whether these are one file or one new folder, with the names and sizes of the last burst.

    Several files elsewhere could be of different saves.
    """
    folders = {_numbered_folder(name) for name in sizes}
    is_one = len(folders) == 1 and folders.isdisjoint({"", *map(_numbered_folder, stored)})
    shape = {(pattern_of(name), size) for name, size in sizes.items()}
    groups = _by_pattern(stored)
    latest = max((file.generation for each, _ in shape for file in groups[each]), default=None)
    earlier = {
        (pattern_of(k), file.size) for k, file in stored.items() if file.generation == latest
    }
    is_alike = shape <= earlier and dict(shape).keys() == dict(earlier).keys()
    return (len(sizes) == 1 or is_one) and is_alike and not missing_parts(sizes, stored)


def _numbered_folder(name: str) -> str:
    found = re.match(r"\D*\d[^/]*/", name)
    return found[0] if found else ""


def _sets(names: Iterable[str]) -> dict[tuple[str, int | None], dict[object, set[str]]]:
    """Each way to see the names as sets: by one number that varies, or by their numbered folder."""
    kinds: dict[tuple[str, int | None], dict[object, set[str]]] = collections.defaultdict(dict)
    for name in names:
        pattern, numbers = pattern_of(name), re.findall(r"\d+", name)
        for place, number in enumerate(numbers):
            others = (*numbers[:place], *numbers[place + 1 :])
            kinds[pattern, place].setdefault(others, set()).add(number)
        if folder := _numbered_folder(name):
            kinds[pattern_of(folder), None].setdefault(folder, set()).add(pattern)
    return kinds


def supersedes(newer: Mapping[str, StoredFile], removed: Mapping[str, StoredFile]) -> bool:
    """Whether the `newer` files are named like the `removed` ones, or have half their size."""
    largest = max(removed, key=lambda name: removed[name].size)
    newer_bytes, removed_bytes = (sum(f.size for f in each.values()) for each in (newer, removed))
    is_namesake = pattern_of(largest) in map(pattern_of, newer)
    return is_namesake or (bool(newer) and 2 * newer_bytes >= removed_bytes)
