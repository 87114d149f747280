"""What a training job adds to its script's time, and how soon TensorBoard shows a point."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/python/support"))

from job_support import MPI, Jobs, channel, tar_of, untar
from jobs import succeed
from live_board import chromium, start_writer, viewer
from s3_server import S3Server

TURNS = 7
# So short that nothing can overlap with it.
SCRIPT = "import os; open(os.environ['SM_MODEL_DIR'] + '/weights', 'w').write('trained')"


def seconds_for(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def overheads(jobs, s3):
    s3.put("code.tar.gz", tar_of({"train.py": SCRIPT}))
    s3.put("data/part", bytes(1 << 20))
    on_s3 = {
        "hyperparameters": {"sagemaker_submit_directory": "s3://demo/code.tar.gz"},
        "InputDataConfig": [channel("training", "s3://demo/data")],
        "OutputDataConfig": {"S3OutputPath": "s3://demo/out"},
    }
    two = {"hosts": 2, "distribution": MPI}
    cases = {"disk/1": {}, "disk/2": two, "s3/1": on_s3, "s3/2": on_s3 | two}
    times = {name: [] for name in ("script", *cases)}
    for _ in range(TURNS):
        alone = sys.executable, "-c", SCRIPT
        times["script"].append(
            seconds_for(lambda c=alone: succeed(*c, SM_MODEL_DIR=str(jobs.folder)))
        )
        for name, fields in cases.items():
            times[name].append(seconds_for(lambda fields=fields: jobs.run(SCRIPT, **fields)))
            key = f"out/{jobs.name}/output/model.tar.gz"
            assert (untar(s3.get(key)) if "s3" in name else jobs.stored()) == {"weights": "trained"}
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name in cases:
        yield {"case": name, "race": "job", "whole": medians[name], "script": medians["script"]}


def latency(jobs):
    write = start_writer(jobs, "s3://demo/boards")
    with viewer(jobs.name, **jobs.variables) as url, chromium(url) as (_, await_value):
        await_value(write(1))
        delays = []
        for step in range(2, 2 + TURNS):
            time.sleep(4 + step / TURNS)  # Until the page is at rest, and then to another phase.
            delays.append(seconds_for(lambda step=step: await_value(write(step))))
    return {
        "case": "live",
        "race": "live",
        "median": statistics.median(delays),
        "slowest": max(delays),
    }


def main():
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "s3")).mkdir()
        s3 = S3Server(folder)
        jobs = Jobs(Path(name), **s3.settings)
        try:
            records = [*overheads(jobs, s3), latency(jobs)]
        finally:
            jobs.close()
            s3.close()
    for record in records:
        print(json.dumps({"bytes": 0, **record}))


if __name__ == "__main__":
    main()
