"""Times the elastic example from `kill -9` of one of 4 ranks to the survivors' next step."""

import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [
    str(ROOT / each) for each in ("tests/python/support", "tests/python/scripts", "examples")
]

from elastic_events import note  # noqa: E402
from elastic_support import ElasticJob  # noqa: E402

KILLS, SIZE = 12, 4
FLAGS = f"-np {SIZE} --min-np 1 --blacklist-cooldown-range 2 2"


def work():
    import fashion_mnist_elastic

    class State(fashion_mnist_elastic.hvd.elastic.TorchState):
        def commit(self):
            super().commit()
            progress = self.sampler.state_dict()
            if progress["processed_num"]:  # Otherwise it ends an epoch, not a step.
                digest = sum(each.double().sum().item() for each in self.model.parameters())
                note("step", step=str(progress), digest=digest)

    fashion_mnist_elastic.hvd.elastic.TorchState = State
    fashion_mnist_elastic.main()


def measure(job):
    chance, recoveries, steps, wrong = random.Random(0), [], [], 0
    for kill in range(KILLS):
        victim = job.next_step(SIZE)[kill % SIZE].pid
        time.sleep(chance.uniform(1, 1.1))
        *_, before, last = (event.time for event in job.events("step") if event.rank == 0)
        steps.append(last - before)
        killed = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        survivors = job.next_step(SIZE - 1)
        recoveries.append(max(event.time for event in survivors) - killed)
        wrong += len({event.digest for event in survivors}) != 1
    figures = {"median": statistics.median(recoveries), "slowest": max(recoveries)}
    return {
        "race": "recovery",
        "bytes": 0,
        **figures,
        "step": statistics.median(steps),
        "wrong": wrong,
    }


if __name__ == "__main__":
    if "HOROVOD_ELASTIC" in os.environ:
        work()
    else:
        with (
            tempfile.TemporaryDirectory() as folder,
            ElasticJob(Path(folder), FLAGS, __file__, "--epochs=1000") as running,
        ):
            print(json.dumps(measure(running)))
