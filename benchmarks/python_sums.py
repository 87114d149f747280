"""Times in-place float32 sums through `horovod.torch`, beside mpi4py's and Gloo's.

mpirun -np 2 python benchmarks/python_sums.py [horovod]

With that word it times `horovod.torch` alone, which suits the environment of Horovod itself.
"""

import contextlib
import importlib
import sys
from functools import partial

import horovod.torch as hvd
import torch
import torch.distributed as dist

from racing import gloo, race, report

SIZES = [8, 1 << 7, *(1 << shift for shift in range(10, 27, 2))]


def resnet50_counts():
    """As in `ringfuse bench`, which Horovod's environment does not have."""
    counts, inputs = [64 * 3 * 49, 64, 64], 64
    for narrow, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        wide = 4 * narrow
        counts += [inputs * wide, wide, wide]
        for _ in range(blocks):
            counts += [inputs * narrow, 9 * narrow**2, narrow * wide, *[narrow] * 4, wide, wide]
            inputs = wide
    return [*counts, inputs * 1000, 1000]


def all_at_once(tensors):
    handles = [hvd.allreduce_async_(t, name=f"g{i}", op=hvd.Sum) for i, t in enumerate(tensors)]
    for handle in handles:
        hvd.synchronize(handle)


def all_on_gloo(tensors):
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()


def ways_for_one(tensor, mpi):
    def ours():
        hvd.allreduce_(tensor, name="one", op=hvd.Sum)

    if mpi is None:
        return {"horovod": ours}
    array, world = tensor.numpy(), mpi.COMM_WORLD
    return {
        "ringfuse": ours,
        "mpi4py": lambda: world.Allreduce(mpi.IN_PLACE, tensor.numpy()),
        "ringfuse_numpy": lambda: hvd.allreduce_(array, name="one", op=hvd.Sum),
        "mpi4py_numpy": lambda: world.Allreduce(mpi.IN_PLACE, array),
        "gloo": lambda: dist.all_reduce(tensor),
    }


def ways_for_many(tensors, mpi):
    if mpi is None:
        return {"horovod": partial(all_at_once, tensors)}

    def one_by_one():
        for tensor in tensors:
            mpi.COMM_WORLD.Allreduce(mpi.IN_PLACE, tensor.numpy())

    return {
        "ringfuse": partial(all_at_once, tensors),
        "mpi4py": one_by_one,
        "gloo": partial(all_on_gloo, tensors),
    }


def run(title, tensors, ways, calls):
    times = race(ways, 11, calls)
    patterns = [(torch.arange(len(tensor)) + i) % 251 for i, tensor in enumerate(tensors)]
    for name, call in ways.items():
        for tensor, pattern in zip(tensors, patterns):
            tensor.copy_(pattern + hvd.rank())
        call()
        sums = (pattern * hvd.size() + sum(range(hvd.size())) for pattern in patterns)
        assert all((t == s).all() for t, s in zip(tensors, sums)), f"{name} got a wrong sum"
    report(title, sum(4 * len(tensor) for tensor in tensors), times)


def main():
    torch.set_num_threads(1)
    mpi = None if sys.argv[1:] == ["horovod"] else importlib.import_module("mpi4py.MPI")
    hvd.init()
    with contextlib.nullcontext() if mpi is None else gloo():
        for size in SIZES:
            tensor = torch.zeros(size // 4)
            run("blocking", [tensor], ways_for_one(tensor, mpi), min(50, (8 << 20) // size + 1))
        for title, counts in (("resnet50", resnet50_counts()), ("many_small", [256] * 1000)):
            tensors = [torch.zeros(count) for count in counts]
            run(title, tensors, ways_for_many(tensors, mpi), 1)


if __name__ == "__main__":
    main()
