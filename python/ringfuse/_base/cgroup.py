"""The tightest limits that this process's control groups set, of version 1 or 2."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

_Limit = tuple[float, Callable[[], float]]  # And how to read what is used of it.


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number(path: Path, key: str = "", unit: float = 1) -> float:
    """NaN for a missing one, and for "max" and -1, which mean no limit."""
    words = _words(path)
    word = dict(zip(words[::2], words[1::2])).get(key, "") if key else "".join(words[:1])
    return unit * int(word) if word.isdigit() else math.nan


class Cgroup:
    """The limits are read once, and are infinite if there are none."""

    def __init__(self, root: Path) -> None:
        self._mount = root / "sys/fs/cgroup"
        lines = [line.split(":", 2) for line in _words(root / "proc/self/cgroup")]
        self._paths = {
            name: Path(line[2].lstrip("/"))
            for line in lines
            if len(line) == 3
            for name in line[1].split(",")
        }
        self.cores, self.used_seconds = _tightest(self._quotas())
        self.bytes, self.used_bytes = _tightest(self._memories())

    def _quotas(self) -> Iterator[_Limit]:
        for folder in (self._mount / group for group in self._groups("")):
            quota, period = _words(folder / "cpu.max") or ("max", "")
            if quota.isdigit():
                used = partial(_number, folder / "cpu.stat", "usage_usec", 1e-6)
                yield int(quota) / int(period), used
        for group in self._groups("cpu"):
            folder = self._mount / "cpu" / group
            cores = _number(folder / "cpu.cfs_quota_us") / _number(folder / "cpu.cfs_period_us")
            yield (
                cores,
                partial(_number, self._mount / "cpuacct" / group / "cpuacct.usage", "", 1e-9),
            )

    def _memories(self) -> Iterator[_Limit]:
        versions = {
            "": ("memory.max", "memory.current", "inactive_file"),
            "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        }
        for controller, (limit, *names) in versions.items():
            for folder in (self._mount / controller / group for group in self._groups(controller)):
                yield _number(folder / limit), partial(_used_bytes, folder, *names)

    def _groups(self, controller: str) -> list[Path]:
        """With its ancestors. In a container only the last of them exists."""
        path = self._paths.get(controller)
        return [] if path is None else [path, *path.parents]


def _used_bytes(folder: Path, used: str, cached: str) -> float:
    """Apart from cached files, which the kernel would drop."""
    return _number(folder / used) - _number(folder / "memory.stat", cached)


def _tightest(limits: Iterable[_Limit]) -> _Limit:
    readable = [(most, used) for most, used in limits if not math.isnan(most + used())]
    return min(readable, key=lambda limit: limit[0], default=(math.inf, float))
