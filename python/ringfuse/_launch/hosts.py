"""Which hosts a job may use, and which ranks go on each."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from .addresses import address_towards, addresses_of

# A name never starts with a dash, which ssh would take for an option.
_NAME = re.compile(r"\w[\w.@-]*", re.ASCII)
_ENTRY = re.compile(
    rf"(?P<name>{_NAME.pattern})(?:\s*:\s*|\s+slots\s*=\s*)(?P<slots>\d{{1,9}})"
    r"(?:\s+max[_-]slots\s*=\s*\d+)?",
    re.IGNORECASE | re.ASCII,
)
_LARGEST_HOSTFILE = 1 << 20


@dataclass(frozen=True)
class Host:
    name: str
    ranks: range
    is_local: bool


def parse_hosts(text: str, bare_names: bool = False) -> list[tuple[str, int]]:
    """The names and slots in `host1:2,host2:2`, or perhaps in `host1,host2`."""
    return _parse_entries((("the list of hosts", entry) for entry in text.split(",")), bare_names)


def read_hostfile(path: str | Path, bare_names: bool = False) -> list[tuple[str, int]]:
    """The names and slots in a file of `host slots=2` or `host:2` lines, or perhaps of `host`."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return read_host_lines(file, str(path), default_slots=int(bare_names))


def read_host_lines(file: TextIO, source: str, default_slots: int) -> list[tuple[str, int]]:
    """With no `default_slots`, a line must give its own."""
    text = file.read(_LARGEST_HOSTFILE + 1)
    if len(text) > _LARGEST_HOSTFILE or "\0" in text:
        raise ValueError(f"{source} is not a hostfile: it must be UTF-8 text of at most 1 MiB")
    entries = [line.partition("#")[0].strip() for line in text.split("\n")]
    lines = ((f"{source}, line {number}", entry) for number, entry in enumerate(entries, 1))
    return _parse_entries(lines, default_slots)


def _parse_entries(entries: Iterable[tuple[str, str]], default_slots: int) -> list[tuple[str, int]]:
    slots = []
    for where, entry in entries:
        entry = " ".join(entry.split())
        if match := _ENTRY.fullmatch(entry):
            slots.append((match["name"], int(match["slots"])))
        elif default_slots and _NAME.fullmatch(entry):
            slots.append((entry, int(default_slots)))
        elif entry:
            raise ValueError(f"{where}: expected HOST:N or HOST slots=N, not {entry[:80]!r}")
    return slots


def place_ranks(slots: Sequence[tuple[str, int]], size: int) -> list[Host]:
    """Fills the hosts in order. A host that is listed twice has the slots of both entries."""
    if size < 1:
        raise ValueError(f"the number of ranks must be at least 1, not {size}")
    available = sum(count for _, count in slots)
    if size > available:
        raise ValueError(f"{size} ranks do not fit in the hosts' {available} slots")
    merged: dict[str | None, tuple[str, int]] = {}
    for name, count in slots:
        key = None if _is_local(name) else name.lower()
        first_name, so_far = merged.get(key, (name, 0))
        merged[key] = first_name, so_far + count
    hosts = []
    unplaced = range(size)
    for key, (name, count) in merged.items():
        if unplaced[:count]:
            hosts.append(Host(name, unplaced[:count], is_local=key is None))
        unplaced = unplaced[count:]
    return hosts


def whole_hosts(slots: Sequence[tuple[str, int]]) -> list[Host]:
    """Each with a rank for every slot."""
    total = sum(count for _, count in slots)
    return place_ranks(slots, total) if total else []


def _is_local(name: str) -> bool:
    if name.lower() in ("localhost", socket.gethostname().lower()):
        return True
    if name == os.environ.get("SLURMD_NODENAME"):
        return True
    if "@" in name or not (addresses := addresses_of(name)):
        return False  # Another user's, or perhaps a name that only ssh knows.
    address = addresses[0]
    return address.startswith("127.") or address == address_towards(address)
