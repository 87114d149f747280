"""Times the tests' scripts for Gloo, without `RINGFUSE_REPLACE` and then with it."""

import json
import tempfile
from pathlib import Path

from torch.testing import assert_close

from workloads import STACKS, launch, usual_launcher

SIZES = {"WIDTH": "256", "STEPS": "30"}
JOBS = [
    (2, "ddp", "compiled_ddp", "fsdp2", "tensor_parallel", "pipelining"),
    (4, "hsdp", "async_save"),
    (2, "load"),
    *((2, stack) for stack in STACKS),
]


def main():
    with tempfile.TemporaryDirectory() as directory:
        for ranks, *names in JOBS:
            results = {}
            for library, replaced in ("gloo", ""), ("ringfuse", "gloo"):
                folder = Path(directory, library)
                launcher = usual_launcher(names[0], ranks)
                results[library], _ = launch(
                    launcher, folder, *names, RINGFUSE_REPLACE=replaced, **SIZES
                )
            for name in names:
                assert_close(*(each[name]["weights"] for each in results.values()))
                times = {library: 1e6 * each[name]["seconds"] for library, each in results.items()}
                print(json.dumps({"race": name, "bytes": 0, **times}), flush=True)


if __name__ == "__main__":
    main()
