"""The process that runs some of a job's rules, and reports each verdict as a line of JSON."""

from __future__ import annotations

import contextlib
import os

from .._rules.task import take_task
from .._rules.verdict import Verdict
from ._evaluation import evaluate, make_rule
from .trials import Trial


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
