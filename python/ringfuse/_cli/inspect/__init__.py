"""`ringfuse inspect`: says what the ranks of a job wait for."""

from __future__ import annotations

import argparse
import collections
import json
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from ... import _core
from ..._base.environment import home
from .snapshots import Snapshot, ask, failure_records, find_endpoints, read_record

# Most of the time between the two looks that an inspection takes.
_SECONDS_OF_A_REAL_WAIT = 0.4
_MOST_SHOWN = 6


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Says what each rank of a job has submitted, and what it waits for."
    parser.add_argument(
        "target",
        nargs="?",
        metavar="JOB|PID|DIR",
        help="a job's name, the process of a rank or of its launcher, or a failure's record; "
        "by default all your jobs on this host, or else the last failure",
    )
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.set_defaults(run=run)


def _find_jobs(target: str | None) -> list[list[Snapshot]]:
    by_job = collections.defaultdict(list)
    for endpoint in find_endpoints(target):
        by_job[endpoint.job].append(endpoint)
    if by_job:
        if jobs := list(filter(None, map(ask, by_job.values()))):
            return jobs
        raise ValueError("no rank on this host answers: they are frozen, or have just ended")
    if target is None:
        if not (records := failure_records()):
            raise ValueError("you have no job on this host, and no record of one that failed")
        sys.stderr.write(f"You have no job on this host. The last failure is {records[-1]}.\n")
        return [read_record(records[-1])]
    for folder in Path(target), home() / "failures" / target:
        if folder.is_dir():
            return [read_record(folder)]
    raise ValueError(
        f"{target} is no job or process that has a rank on this host, nor the record of a failure. "
        "A rank can be asked from its `init` until its `shutdown`"
    )


def _diagnose(snapshots: list[Snapshot]) -> str:
    at_least = 0.0 if any(snapshot["ending"] for snapshot in snapshots) else _SECONDS_OF_A_REAL_WAIT
    return _core.diagnose([json.dumps(each).encode() for each in snapshots], at_least).decode()


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_SHOWN} more" if len(items) > _MOST_SHOWN else ""
    return ", ".join(items[:_MOST_SHOWN]) + more


def _details(snapshot: Snapshot) -> Iterator[str]:
    for each in snapshot["sets"]:
        where = f" to the process set {each['ranks']}" if each["ranks"] else ""
        latest = ", most recently " + ", ".join(each["recent"][-_MOST_SHOWN:])
        yield f"submitted {each['submitted']}{where}{latest if each['recent'] else ''}"
        for verb, transferring in ("waits for", False), ("transfers", True):
            if waits := [
                w["operation"] for w in each["waits"] if w["transferring"] == transferring
            ]:
                yield f"{verb} {_some(waits)}"
        if each["joined"]:
            yield "has joined"
    if snapshot["interpreter_busy"]:
        yield "has no stack to show, since native code holds the GIL"
    yield textwrap.dedent(snapshot["stack"]).rstrip()


def _describe(snapshots: list[Snapshot]) -> str:
    first = snapshots[0]
    parts = [f"Job {first['job']}, of size {first['size']}\n{_diagnose(snapshots)}"]
    alike = collections.defaultdict(list)
    for each in snapshots:
        details = textwrap.indent("\n".join(filter(None, _details(each))), "  ")
        alike[details].append(f"rank {each['rank']} (process {each['pid']} on {each['host']})")
    parts += [f"{_some(ranks)}\n{details}" for details, ranks in alike.items()]
    # A tensor's name must not steer the terminal.
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: ascii(m[0])[1:-1], "\n\n".join(parts))


def run(options: argparse.Namespace) -> int:
    jobs = _find_jobs(options.target)
    if options.json:
        found = [{"job": job[0]["job"], "diagnosis": _diagnose(job), "ranks": job} for job in jobs]
        print(json.dumps(found, indent=1))
    else:
        print("\n\n".join(map(_describe, jobs)))
    return 0
