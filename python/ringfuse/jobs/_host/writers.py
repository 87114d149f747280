"""Finds the processes that have files open for writing. Unlike a lease, /proc works on NFS too."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from ..._base.procfs import all_pids, read_text


class Writer(NamedTuple):
    pid: int
    descriptor: str
    appends: bool


def find_writers(paths: Mapping[str, str], known: Mapping[str, Writer]) -> dict[str, Writer]:
    """A writer for each of the named files that has one. Those of the last look are asked first."""
    wanted: dict[tuple[int, int], list[str]] = {}
    file_names = set()
    for name, path in paths.items():
        if identity := _identity(path):
            wanted.setdefault(identity, []).append(name)
            file_names.add(os.path.basename(os.path.realpath(path)))
    found: dict[str, Writer] = {}
    for pid, descriptor in _descriptors(known, file_names) if wanted else ():
        identity = _identity(f"/proc/{pid}/fd/{descriptor}")
        if identity in wanted and (writer := _as_writer(pid, descriptor)):
            found.update(dict.fromkeys(wanted.pop(identity), writer))
        if not wanted:
            break
    return found


def _descriptors(known: Mapping[str, Writer], file_names: Set[str]) -> Iterator[tuple[int, str]]:
    """Only the links' last words count, since a job's processes see its folders elsewhere."""
    yield from ((writer.pid, writer.descriptor) for writer in known.values())
    for pid in all_pids():
        with contextlib.suppress(OSError):  # It has gone, or is another user's.
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(f"/proc/{pid}/fd/{descriptor}").rpartition("/")[2] in file_names:
                        yield pid, descriptor


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _as_writer(pid: int, descriptor: str) -> Writer | None:
    found = re.search(r"^flags:\s*(\d+)", read_text(f"/proc/{pid}/fdinfo/{descriptor}"), re.M)
    flags = int(found[1], 8) if found else os.O_RDONLY
    is_writer = flags & os.O_ACCMODE != os.O_RDONLY
    return Writer(pid, descriptor, bool(flags & os.O_APPEND)) if is_writer else None
