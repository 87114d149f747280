"""Times the tests' scripts for Gloo, without `RINGFUSE_REPLACE` and with it, in turns."""

import json
import statistics
import tempfile
from pathlib import Path

from torch.testing import assert_close

from workloads import STACKS, launch, usual_launcher

SIZES = {"WIDTH": "256", "STEPS": "30"}
ROUNDS = 3
JOBS = [
    (2, "ddp", "compiled_ddp", "fsdp2", "tensor_parallel", "pipelining"),
    (4, "hsdp", "async_save"),
    (2, "load"),
    *((2, stack) for stack in STACKS),
]


def main():
    with tempfile.TemporaryDirectory() as directory:
        for ranks, *names in JOBS:
            results = {"gloo": [], "ringfuse": []}
            for _ in range(ROUNDS):
                for library, replaced in ("gloo", ""), ("ringfuse", "gloo"):
                    job = usual_launcher(names[0], ranks), Path(directory, library), *names
                    results[library].append(launch(*job, RINGFUSE_REPLACE=replaced, **SIZES)[0])
            for name in names:
                for theirs, ours in zip(*results.values()):
                    assert_close(ours[name]["weights"], theirs[name]["weights"])
                times = {
                    library: 1e6 * statistics.median(job[name]["seconds"] for job in jobs)
                    for library, jobs in results.items()
                }
                print(json.dumps({"race": name, "bytes": 0, **times}), flush=True)


if __name__ == "__main__":
    main()
