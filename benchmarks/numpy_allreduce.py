"""Times `ringfuse.allreduce_` beside mpi4py's `Allreduce`, in one process, on NumPy arrays.

mpirun -np 2 python benchmarks/numpy_allreduce.py [--first mpi4py|ringfuse]
"""

import argparse
import importlib
import statistics
import time
from typing import Callable

import numpy as np

import ringfuse

SIZES = [8, 1 << 10, *(1 << shift for shift in range(16, 29))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", choices=["mpi4py", "ringfuse"], default="mpi4py")
    if parser.parse_args().first == "ringfuse":  # It is then the one that initialises MPI.
        ringfuse.init()
    mpi = importlib.import_module("mpi4py.MPI")
    ringfuse.init()
    world, rank, size = mpi.COMM_WORLD, ringfuse.rank(), ringfuse.size()
    contestants = {
        "ringfuse": lambda array: ringfuse.allreduce_(array, op=ringfuse.Sum),
        "mpi4py": lambda array: world.Allreduce(mpi.IN_PLACE, array),
    }

    def microseconds(call: Callable[[np.ndarray], object], array: np.ndarray, calls: int) -> float:
        call(array)  # Otherwise each pays for the caches as its rival left them.
        world.Barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call(array)
        return world.allreduce((time.perf_counter() - start) / calls * 1e6, mpi.MAX)

    if rank == 0:
        print(f"{'bytes':>10} {'ringfuse us':>12} {'mpi4py us':>12} {'speedup':>8}")
    for nbytes in SIZES:
        pattern = (np.arange(nbytes // 4) % 251).astype(np.float32)
        array = pattern + rank
        samples: dict[str, list[float]] = {name: [] for name in contestants}
        for _ in range(31 if nbytes < 1 << 25 else 7):
            for name, call in contestants.items():
                samples[name].append(microseconds(call, array, min(100, (16 << 20) // nbytes + 1)))
        for name, call in contestants.items():
            array = pattern + rank
            call(array)
            assert (array == pattern * size + sum(range(size))).all(), f"{name} got a wrong sum"
        ours, theirs = (statistics.median(times) for times in samples.values())
        if rank == 0:
            print(f"{nbytes:10} {ours:12.1f} {theirs:12.1f} {theirs / ours:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
