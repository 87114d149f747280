"""Finds the snapshots that a job's ranks give of themselves: live, or as saved when it failed."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ... import _core
from ..._base.environment import home
from ..._base.procfs import descends_from, is_same_user, process

# The other end is in csrc/diagnostics/inspector.cpp.
_ENDPOINT = re.compile(r"@(ringfuse-inspect/([\w-]+)/(\d+)/(\d+))$", re.MULTILINE)
_SECONDS_FOR_AN_ANSWER = 15
_LARGEST_RECORD = 64 << 20

Snapshot = dict[str, Any]


class Endpoint(NamedTuple):
    address: str
    job: str
    rank: int
    pid: int

    def is_own(self) -> bool:
        with contextlib.suppress(OSError):
            return f"\nUid:\t{os.getuid()}\t" in Path(f"/proc/{self.pid}/status").read_text(
                "latin-1"
            )
        return False

    def is_stopped(self) -> bool:
        found = process(self.pid)
        return found is not None and found.state == "T"

    def is_of_training_job(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            variables = Path(f"/proc/{self.pid}/environ").read_bytes().split(b"\0")
            return os.fsencode(f"TRAINING_JOB_NAME={name}") in variables
        return False


def find_endpoints(target: str | None) -> list[Endpoint]:
    """Of the ranks on this host that `target` means: a process, a job's name, or all."""
    table = Path("/proc/net/unix").read_text("latin-1")
    every = {Endpoint(m[1], m[2], int(m[3]), int(m[4])) for m in _ENDPOINT.finditer(table)}
    if target is None:
        return sorted(filter(Endpoint.is_own, every))
    jobs = {
        endpoint.job
        for endpoint in every
        if endpoint.job == target
        or endpoint.is_of_training_job(target)
        or (target.isascii() and target.isdigit() and descends_from(endpoint.pid, int(target)))
    }
    endpoints = sorted(endpoint for endpoint in every if endpoint.job in jobs and endpoint.is_own())
    if jobs and not endpoints:
        raise PermissionError(f"the job of {target} is another user's, and only its owner can ask")
    return endpoints


def ask(endpoints: list[Endpoint]) -> list[Snapshot]:
    """Any rank speaks for all that it can reach, which is not all if one between is frozen."""
    snapshots: dict[int, Snapshot] = {}
    stopped = [endpoint.rank for endpoint in endpoints if endpoint.is_stopped()]
    running = [endpoint for endpoint in endpoints if endpoint.rank not in stopped]
    with ThreadPoolExecutor(len(endpoints)) as pool:
        for some in running[:1], running[1:]:
            unheard = [endpoint for endpoint in some if endpoint.rank not in snapshots]
            for answer in pool.map(lambda endpoint: list(_call(endpoint)), unheard):
                snapshots.update({snapshot["rank"]: snapshot for snapshot in answer})
    if not snapshots and stopped:
        raise ValueError(
            f"every rank on this host is stopped (rank {', '.join(map(str, stopped))}), and goes "
            "on if its process gets SIGCONT"
        )
    for snapshot in snapshots.values():
        snapshot["stopped_neighbours"] = sorted({*snapshot["stopped_neighbours"], *stopped})
    return [snapshots[rank] for rank in sorted(snapshots)]


def _call(endpoint: Endpoint) -> Iterator[Snapshot]:
    with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(OSError):
        link.settimeout(_SECONDS_FOR_AN_ANSWER)
        link.connect(f"\0{endpoint.address}")
        # Anyone may take any name for a socket.
        if is_same_user(link):
            with link.makefile("rb") as lines:
                yield from (json.loads(line) for line in lines if line.endswith(b"\n"))


def failure_records() -> list[Path]:
    """The oldest first."""
    folders = {path.parent for path in home().glob("failures/*/rank-*.json")}
    return sorted(folders, key=os.path.getmtime)


def read_record(folder: Path) -> list[Snapshot]:
    snapshots = []
    for path in folder.glob("rank-*.json"):
        try:
            if path.stat().st_size > _LARGEST_RECORD:
                raise ValueError("it is larger than 64 MiB")
            _core.check_snapshot(content := path.read_bytes())
            snapshots.append(json.loads(content))
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from None
    if len({(snapshot["job"], snapshot["size"]) for snapshot in snapshots}) != 1:
        raise ValueError(f"{folder} must hold the rank-N.json files of one failed job")
    return sorted(snapshots, key=lambda snapshot: snapshot["rank"])
