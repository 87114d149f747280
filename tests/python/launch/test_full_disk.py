"""A full disk under a log or a timeline costs the log, and not the job."""

import json
import subprocess
import sys

import pytest

from failing_stores import fill, small_disk
from jobs import RINGFUSE, TIMEOUT, environment, run

TRAIN = """
import time, ringfuse as rf
rf.init()
for step in range(400):
    print(rf.allreduce(step), "x" * 200)
time.sleep(0.1)
print("finished on", rf.size())
"""


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as folder:
        yield folder


def train(*options):
    return [RINGFUSE, "run", "-np", "2", *map(str, options), sys.executable, "-c", TRAIN]


@pytest.mark.parametrize(("kind", "is_full"), [("--gloo", True), ("--min-np=1", False)])
def test_under_the_output_files(disk, kind, is_full):
    if is_full:
        fill(disk)
    ended = run(*train(kind, "--output-filename", disk / "out"))
    assert (ended.returncode, ended.stdout.count("finished on 2")) == (0, 2)
    [warning] = ended.stderr.splitlines()
    assert f"{disk}/out: No space left" in warning


def test_under_the_launchers_own_output(disk):
    with (disk / "log").open("w") as log:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.PIPE}
        ended = subprocess.run(train("--gloo"), env=environment(), timeout=TIMEOUT, **pipes)
    [warning] = ended.stderr.decode().splitlines()
    assert (ended.returncode, f"{disk}/log: No space left" in warning) == (0, True)


@pytest.mark.parametrize(("kind", "is_full"), [("--gloo", False), ("--min-np=1", True)])
def test_under_the_timeline(disk, kind, is_full):
    if is_full:
        fill(disk)
    ended = run(*train(kind, "--timeline-filename", disk / "trace.json"))
    assert (ended.returncode, ended.stdout.count("finished on 2")) == (0, 2)
    assert ended.stderr.count(f"'{disk}/trace.json': No space left") == 1
    assert len(ended.stderr.splitlines()) <= 2  # The other rank's file may fill up too.
    if not is_full:
        assert json.loads((disk / "trace.json.rank1").read_text())[0]["pid"] == 1


def test_under_a_jobs_log(training_jobs):
    with small_disk(training_jobs.home, "1m"):
        log = training_jobs.run("open('../model/m', 'w').write('x'); print('line\\n' * 500_000)")
        assert log.count(f"some lines are missing from {training_jobs.home}/jobs/job-1/log") == 1
        assert training_jobs.stored() == {"m": "x"}
