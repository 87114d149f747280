"""What the profiler's tests share."""

import contextlib
import io
import json
import math
import sys
import time
from pathlib import Path

from jobs import RINGFUSE, SCRIPTS, succeed
from ringfuse._cli import main
from ringfuse.profiler import AlgorithmMetricsReader

PLANTED = [sys.executable, SCRIPTS / "profiler_planted.py"]
START = 1_800_000_000


def profile(run, *command, ranks=2, config=None, options=(), prefix=(), **variables):
    if config is not None:
        (path := Path(f"{run}.json")).write_text(json.dumps(config))
        options = [*options, "--profile-config", path]
    launcher = [*prefix, RINGFUSE, "run", "--gloo", "-np", ranks, "--profile", run, *options]
    return succeed(*launcher, *command, **variables)


def report(*arguments):
    """What `ringfuse report` prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["report", *map(str, arguments)]) == 0
    return printed.getvalue()


def findings(run, *arguments):
    return [
        v for v in json.loads(report(run, "--json", *arguments)) if v["status"] == "IssuesFound"
    ]


def events(run, kind, rank=0):
    every = AlgorithmMetricsReader(run).get_events(0, math.inf)
    return [each for each in every if (each.event_phase, each.pid) == (kind, rank)]


def write_samples(run, count, hosts=("algo-1",), **series):
    """In SageMaker's format, at 500 ms. Each series is a value, or a function of host and index."""
    dimensions = {
        "cpu": ("cpu", "CPUUtilization"),
        "wait": ("cpu", "I/OWaitPercentage"),
        "gpu": ("gpu", "GPUUtilization"),
        "held": ("gpu", "GPUMemoryUtilization"),
    }
    for number, host in enumerate(hosts):
        files = {}
        for index in range(count):
            when = START + index / 2
            hour = time.strftime("%Y%m%d%H", time.gmtime(when))
            lines = files.setdefault(f"{hour}/{int(when) // 60 * 60}.{host}.json", [])
            for order, (key, value) in enumerate(series.items()):
                kind, dimension = dimensions.get(key[:-1], ("memory", ""))
                line = {
                    "Type": kind,
                    "Name": kind + key[-1] if dimension else "MemoryUsedPercent",
                    "Dimension": dimension,
                    "Value": value(number, index) if callable(value) else value,
                    "NodeId": host,
                    "Timestamp": when + order / 1000,
                }
                lines.append(json.dumps(line) + "\n")
        for name, lines in files.items():
            (path := run / "system/incremental" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(lines))
    (run / "training_job_end.ts").touch()
    return run
