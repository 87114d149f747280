"""Measures a rank's share of a core while it does nothing, and the memory that Ringfuse adds.

mpirun -np 2 python benchmarks/footprint.py
"""

import importlib
import json
import re
import time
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

    for size in SIZES:
        tensor = memory[: size // 4]
        rf.allreduce_(tensor)
        rf.allreduce_(tensor[::2], prescale_factor=2, postscale_factor=0.5)
        rf.allreduce_(tensor, op=rf.Adasum)
        rf.grouped_allreduce_(np.array_split(tensor, 200))
        rf.broadcast_(tensor, 0)
        report("memory", size, extra_mib=(resident_bytes("VmHWM") - before) / 2**20)
    assert memory.min() == memory.max() == 1, "a result is wrong"
    idle = core_share(lambda: time.sleep(SECONDS))
    report("waiting", 0, idle=idle, late_peer=core_share(with_a_late_peer))


if __name__ == "__main__":
    main()
