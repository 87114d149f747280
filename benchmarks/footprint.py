"""Measures a rank's share of a core while it does nothing, and the memory that Ringfuse adds.

mpirun -np 2 python benchmarks/footprint.py
"""

import importlib
import json
import re
import time
from functools import partial
from pathlib import Path

import numpy as np

SECONDS = 4
SIZES = [1 << 20, 64 << 20, 1 << 30]


def resident_bytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) << 10


def core_share(call):
    cpu, wall = time.process_time(), time.perf_counter()
    call()
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


def main():
    memory = np.ones(max(SIZES) // 4, np.float32)
    before = resident_bytes("VmRSS")
    rf = importlib.import_module("ringfuse")
    rf.init()

    def report(race, size, **figures):
        most = {k: float(rf.allreduce(float(v), op=rf.Max)) for k, v in figures.items()}
        if rf.rank() == 0:
            print(json.dumps({"race": race, "bytes": size, **most}), flush=True)

    def with_a_late_peer():
        time.sleep(SECONDS if rf.rank() == rf.size() - 1 else 0)
        rf.allreduce_(memory[:256])

    def check(tensor, wanted, collective):
        tensor[:] = rf.rank() + 1
        collective(tensor)
        assert np.allclose([tensor.min(), tensor.max()], wanted), "a result is wrong"

    mean = (rf.size() + 1) / 2
    for size in SIZES:
        tensor = memory[: size // 4]
        check(tensor, mean, rf.allreduce_)
        check(
            tensor[::2], 2 * mean, partial(rf.allreduce_, prescale_factor=4, postscale_factor=0.5)
        )
        check(tensor, mean, lambda whole: rf.grouped_allreduce_(np.array_split(whole, 200)))
        check(tensor, 1, partial(rf.broadcast_, root_rank=0))
        check(tensor, mean, partial(rf.allreduce_, op=rf.Adasum))  # Parallel vectors average.
        report("memory", size, extra_mib=(resident_bytes("VmHWM") - before) / 2**20)
    idle = core_share(lambda: time.sleep(SECONDS))
    report("waiting", 0, idle=idle, late_peer=core_share(with_a_late_peer))


if __name__ == "__main__":
    main()
