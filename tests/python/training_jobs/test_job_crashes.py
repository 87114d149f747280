"""Kills a checkpointing job at random moments. The next run must find a whole checkpoint."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import checkpointing_script
from checkpointing_script import WAYS, newest
from failing_stores import cutting_proxy, disk_that_fills_up
from job_support import Jobs, eventually
from jobs import is_gone
from s3_server import settings_for

VICTIMS = "script", "agent", "supervisor"


def step_in(read_store):
    """As the plain files show it, which they may not while a commit moves them."""
    with contextlib.suppress(Exception):
        return newest({k: v for k, v in read_store().items() if not k.startswith(".")})
    return 0


def crash_repeatedly(jobs, way, uri, read_store, kills):
    """Returns the step that each run resumed from."""
    chance, least = random.Random(f"{way} {uri[:2]}"), 0
    (journal := jobs.folder / "journal").touch()
    source = Path(checkpointing_script.__file__).read_text()
    first_victim = chance.randrange(len(VICTIMS))
    for turn in range(kills + 1):
        options = {"way": way, "journal": str(journal)}
        jobs.start(source, 1, options, CheckpointConfig={"S3Uri": uri})
        eventually(
            lambda turn=turn: journal.read_text().count("\n") > turn or "Failed" in jobs.log()
        )
        assert journal.read_text().count("\n") > turn, jobs.log()
        pid, step = journal.read_text().splitlines()[turn].split(" ", 1)
        assert step.isdigit(), f"{way} on {uri}, run {turn}: {step}"
        assert int(step) >= least, f"{way} on {uri}, run {turn}: the store had step {least}"
        script = psutil.Process(int(pid))
        family = [script, *script.parents()[:2]]
        if turn == 0:  # So that there is something to lose.
            eventually(lambda: step_in(read_store))
        time.sleep(chance.uniform(0, 4.5) * (turn < kills))
        least = max(int(step), step_in(read_store))
        family[(first_victim + turn) % len(VICTIMS)].kill()
        eventually(lambda family=family: all(is_gone(each.pid) for each in family))
    return [int(line.split()[1]) for line in journal.read_text().splitlines()]


@pytest.mark.quick_only("1")
@pytest.mark.parametrize("kills", [1, 25])
def test_the_next_run_resumes_from_a_whole_checkpoint(tmp_path, s3_server, kills):
    chance, prefix = random.Random(1), f"{tmp_path.name}/"

    def should_cut(*_):
        time.sleep(0.01)  # So that some kills fall within a commit.
        return chance.random() < 0.02

    def on_disk(way):
        paths = filter(Path.is_file, (disk / way).rglob("*"))
        return {str(path.relative_to(disk / way)): path.read_bytes() for path in paths}

    def on_s3(way):
        return {
            key: s3_server.get(f"{prefix}{way}/{key}") for key in s3_server.keys(f"{prefix}{way}/")
        }

    def lane(way, root, read):
        (folder := tmp_path / f"{way}-{read.__name__}").mkdir()
        with contextlib.closing(Jobs(folder, **settings_for(endpoint))) as jobs:
            return crash_repeatedly(jobs, way, f"{root}{way}", lambda: read(way), kills)

    with (
        cutting_proxy(s3_server.settings["AWS_ENDPOINT_URL"], should_cut) as endpoint,
        disk_that_fills_up(tmp_path / "disk") as disk,
        ThreadPoolExecutor(2 * len(WAYS)) as pool,
    ):
        stores = (f"{disk}/", on_disk), (f"s3://demo/{prefix}", on_s3)
        lanes = [pool.submit(lane, way, *store) for way in WAYS for store in stores]
        resumed = [each.result() for each in lanes]
    # If nothing more had been stored between the kills, they would have shown little.
    assert sum(steps[-1] - steps[1] for steps in resumed) >= kills - 1, resumed
