"""The tightest limits that this process's control groups set, of version 1 or 2."""

from __future__ import annotations

import math
from pathlib import Path


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number(path: Path, key: str | None = None) -> float:
    """NaN for a missing one, and for "max" and -1, which mean no limit."""
    words = _words(path)
    word = dict(zip(words[::2], words[1::2])).get(key, "") if key else "".join(words[:1])
    return int(word) if word.isdigit() else math.nan


class Cgroup:
    def __init__(self, root: Path) -> None:
        self._mount = root / "sys/fs/cgroup"
        lines = [line.split(":", 2) for line in _words(root / "proc/self/cgroup")]
        self._paths = {
            name: Path(line[2].lstrip("/"))
            for line in lines
            if len(line) == 3
            for name in line[1].split(",")
        }

    def cpu(self) -> tuple[float, float]:
        """The quota in cores, and the seconds used so far."""
        found = []
        for group in self._groups(""):
            quota, period = _words(self._mount / group / "cpu.max") or ("max", "")
            if quota.isdigit():
                used = _number(self._mount / group / "cpu.stat", "usage_usec") / 1e6
                found.append((int(quota) / int(period), used))
        for group in self._groups("cpu"):
            folder = self._mount / "cpu" / group
            cores = _number(folder / "cpu.cfs_quota_us") / _number(folder / "cpu.cfs_period_us")
            found.append((cores, _number(self._mount / "cpuacct" / group / "cpuacct.usage") / 1e9))
        return _tightest(found)

    def memory(self) -> tuple[float, float]:
        """The limit, and the bytes in use, apart from cached files that the kernel would drop."""
        versions = {
            "": ("memory.max", "memory.current", "inactive_file"),
            "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        }
        found = []
        for controller, (limit, used, cached) in versions.items():
            for folder in (self._mount / controller / group for group in self._groups(controller)):
                if (most := _number(folder / limit)) < 2**62:
                    droppable = _number(folder / "memory.stat", cached)
                    found.append((most, _number(folder / used) - droppable))
        return _tightest(found)

    def _groups(self, controller: str) -> list[Path]:
        """With its ancestors. In a container only the last of them exists."""
        path = self._paths.get(controller)
        return [] if path is None else [path, *path.parents]


def _tightest(found: list[tuple[float, float]]) -> tuple[float, float]:
    return min((pair for pair in found if not math.isnan(sum(pair))), default=(math.inf, 0))
