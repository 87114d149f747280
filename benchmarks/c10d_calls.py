"""Times torch.distributed's calls on Ringfuse, on Gloo and in mpi4py: c10d_calls.py [BYTES...]

A size is that of one rank's block. `wrapper` is the same call on torch's `fake` back end, which
moves nothing. No back end can avoid that, so the limit is mpi4py's time plus the wrapper's.
"""

import functools
import sys
import warnings

import horovod.torch as hvd
import torch
import torch.distributed as dist
from mpi4py import MPI

from racing import gloo, race, report

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


def there_and_back(send, recv, message, *group):
    """Between ranks 0 and 1."""
    for call in (send, recv)[:: 1 - 2 * RANK] if RANK < 2 else ():
        call(message, 1 - RANK, *group)


def calls(count):
    """Each call in torch and in mpi4py, its input, its output, and that one's last value."""
    x, y, wide, other = (torch.zeros(n) for n in (count, count, count * SIZE, count * SIZE))
    xs, ys, wides, others = (each.numpy() for each in (x, y, wide, other))
    total = SIZE * (SIZE + 1) / 2
    return {
        "all_reduce": (
            lambda group: dist.all_reduce(x, group=group),
            lambda: WORLD.Allreduce(MPI.IN_PLACE, xs),
            *(x, x, total),
        ),
        "broadcast": (lambda g: dist.broadcast(x, 0, g), lambda: WORLD.Bcast(xs), x, x, 1),
        "all_gather": (
            lambda group: dist.all_gather_into_tensor(wide, x, group),
            lambda: WORLD.Allgather(xs, wides),
            *(x, wide, SIZE),
        ),
        "reduce_scatter": (
            lambda group: dist.reduce_scatter_tensor(y, wide, group=group),
            lambda: WORLD.Reduce_scatter_block(wides, ys),
            *(wide, y, total),
        ),
        "all_to_all": (
            lambda group: dist.all_to_all_single(other, wide, group=group),
            lambda: WORLD.Alltoall(wides, others),
            *(wide, other, SIZE),
        ),
        "send_recv": (
            lambda group: there_and_back(dist.send, dist.recv, x, group),
            lambda: there_and_back(WORLD.Send, WORLD.Recv, xs),
            *(x, x, 1 if RANK < 2 else RANK + 1),
        ),
    }


def main():
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    hvd.init()
    with gloo():
        groups = {name: dist.new_group(backend=name) for name in ("ringfuse", "gloo", "fake")}
        for size in map(int, sys.argv[1:] or (16, 16 << 10, 1 << 20, 16 << 20)):
            for name, (in_torch, in_mpi, source, result, last) in calls(size // 4).items():
                source.fill_(RANK + 1)
                in_torch(groups["ringfuse"])
                assert result[-1] == last, f"{name} gave {result[-1]}"
                source.zero_()
                contestants = {
                    **{n: functools.partial(in_torch, groups[n]) for n in ("ringfuse", "gloo")},
                    "mpi4py": in_mpi,
                    "wrapper": functools.partial(calls(1)[name][0], groups["fake"]),
                }
                report(name, size, race(contestants, 15, 20 if size <= 1 << 16 else 2))


if __name__ == "__main__":
    main()
