"""`ringfuse job`: runs training jobs, and looks after them."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from datetime import datetime
from pathlib import Path

from .._job_store import queries
from .._launch.grace import WARNING_SIGNALS
from ..jobs._api import service
from ..jobs._api.requests import read_request

_EXIT_STATUSES = {"Completed": 0, "Failed": 1, "Stopped": 3}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "SageMaker's training jobs, on your own machines."
    commands = parser.add_subparsers(dest="action", required=True)
    run = commands.add_parser("run", help="start a job, and show its log")
    run.add_argument("request", type=Path, metavar="REQUEST", help="a CreateTrainingJob body")
    run.add_argument("--detach", action="store_true", help="print the job's name, and return")
    run.add_argument("--hostfile", metavar="FILE", help="real hosts, one on each line")
    run.set_defaults(run=_run)
    commands.add_parser("list", help="list the jobs, the newest first").set_defaults(run=_list)
    for name, action, meaning in (
        ("describe", _describe, "print DescribeTrainingJob's JSON"),
        ("logs", _logs, "print a job's log"),
        ("stop", _stop, "send a job SIGTERM, and keep what it saves"),
    ):
        command = commands.add_parser(name, help=meaning)
        command.add_argument("name", metavar="NAME", help="its TrainingJobName")
        command.set_defaults(run=action)
        if action is _logs:
            command.add_argument("-f", "--follow", action="store_true", help="until the job ends")


def _run(options: argparse.Namespace) -> int:
    folder = options.request.absolute().parent
    name = service.create(read_request(options.request), folder, options.hostfile).name
    if options.detach:
        print(name)
        return 0
    for number in WARNING_SIGNALS:
        signal.signal(number, lambda number, _: service.forward_signal(name, number))
    try:
        service.follow(name, service.print_at_once)
    except KeyboardInterrupt:
        sys.stderr.write(f"\nThe job goes on. To end it: ringfuse job stop {name}\n")
        raise
    return _EXIT_STATUSES[queries.describe(name)["TrainingJobStatus"]]


def _list(_: argparse.Namespace) -> int:
    rows = [("NAME", "STATUS", "SECONDARY", "CREATED")]
    for job in queries.summaries():
        created = f"{job['CreationTime'].astimezone():%Y-%m-%d %H:%M:%S}"
        rows.append(
            (job["TrainingJobName"], job["TrainingJobStatus"], job["SecondaryStatus"], created)
        )
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _describe(options: argparse.Namespace) -> int:
    print(json.dumps(queries.describe(options.name), indent=2, default=datetime.isoformat))
    return 0


def _logs(options: argparse.Namespace) -> int:
    service.follow(options.name, service.print_at_once, to_the_end=options.follow)
    return 0


def _stop(options: argparse.Namespace) -> int:
    queries.stop(options.name)
    return 0
