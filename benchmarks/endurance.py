"""What a million operations of every kind, each with a new name, leave behind.

mpirun -np 2 python benchmarks/endurance.py
"""

import json
import os

import numpy as np

import ringfuse as rf
from footprint import resident_bytes

OPERATIONS, WARM_UP, IN_A_TURN = 1_000_000, 50_000, 10


def take_turn(number):
    """Returns whether every result was right."""
    rank, size = rf.rank(), rf.size()
    names = (f"{number}.{index}" for index in range(IN_A_TURN))
    rows = size * (1 + number % 61) * (500 if number % 100 == 0 else 1)
    mine, total = np.full(rows, number + rank), size * number + sum(range(size))
    early = [(next(names), mine + index) for index in range(3)]
    handles = {
        name: rf.allreduce_async(x, name=name, op=rf.Sum)
        for name, x in early[:: 1 - 2 * (rank % 2)]
    }
    results = [
        rf.allreduce(mine, name=next(names), op=rf.Sum) == total,
        rf.grouped_allreduce([mine, mine], name=next(names), op=rf.Max)[1] == number + size - 1,
        rf.broadcast(mine, 0, name=next(names)) == number,
        rf.allgather(mine[: 1 + rank], name=next(names))[-1] == number + size - 1,
        rf.alltoall(mine, name=next(names))[0] == number,
        rf.reducescatter(mine, name=next(names), op=rf.Sum) == total,
        *(rf.synchronize(handles[name]) == total + size * i for i, (name, _) in enumerate(early)),
    ]
    rf.barrier()
    return all(result.all() for result in results)


def held():
    return np.array([resident_bytes("VmRSS") / 2**20, len(os.listdir("/proc/self/fd"))])


def main():
    rf.init()
    wrong = sum(not take_turn(-turn - 1) for turn in range(WARM_UP // IN_A_TURN))
    before = held()
    wrong += sum(not take_turn(turn) for turn in range(OPERATIONS // IN_A_TURN))
    assert not wrong, "a result is wrong"
    most = rf.allreduce(held() - before, op=rf.Max).tolist()
    if rf.rank() == 0:
        figures = dict(zip(("grown_mib", "descriptors"), most))
        print(json.dumps({"race": "endurance", "bytes": 0, **figures}))


if __name__ == "__main__":
    main()
