"""How a process that runs a job's rules talks to the supervisor: in lines of JSON."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .._base.threads import in_thread
from .verdict import Verdict


def _end_with_the_supervisor() -> None:
    sys.stdin.read()
    os._exit(1)


def take_task() -> tuple[Any, Callable[[Verdict], None]]:
    """What the supervisor asks for, and how to answer it. End with `os._exit`: an orderly exit
    would wait for the lock of stdin."""
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A user's rule may print.
    task = json.loads(sys.stdin.readline())
    in_thread(_end_with_the_supervisor)

    def report(verdict: Verdict) -> None:
        sys.stdout.flush()
        print(json.dumps(verdict._asdict()), file=reports, flush=True)

    return task, report
