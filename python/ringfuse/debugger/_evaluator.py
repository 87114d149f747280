"""The process that runs some of a job's rules, and reports each verdict as a line of JSON."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .._base.threads import in_thread
from ._evaluation import Verdict, evaluate, make_rule
from .trials import Trial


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


def main() -> None:
    task, report = take_task()
    with contextlib.suppress(OSError):  # The request's relative paths start there.
        os.chdir(task["folder"])
    trial, rules = Trial(task["run"]), {}
    for name, parameters in task["rules"].items():
        try:
            rules[name] = make_rule(parameters, trial)
        except Exception as error:
            report(Verdict(name, "Error", message=f"The rule did not start: {error!r}"))
    for verdict in evaluate(trial, rules, follow=True):
        report(verdict)
    os._exit(0)


if __name__ == "__main__":
    main()
