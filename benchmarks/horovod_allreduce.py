"""Times sums through `horovod.torch`. Run it under mpirun with Horovod, and then with Ringfuse."""

import statistics
import time

import horovod.torch as hvd
import torch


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


def blocking(tensors):
    hvd.allreduce_(tensors[0], name="one", op=hvd.Sum)


def all_at_once(tensors):
    handles = [hvd.allreduce_async_(t, name=f"g{i}", op=hvd.Sum) for i, t in enumerate(tensors)]
    for handle in handles:
        hvd.synchronize(handle)


def report(title, reduce, counts, repeats):
    tensors = [torch.zeros(count) for count in counts]
    seconds = []
    for _ in range(3 + repeats):
        start = time.perf_counter()
        reduce(tensors)
        seconds.append(time.perf_counter() - start)
    for index, tensor in enumerate(tensors):
        tensor.fill_(index + hvd.rank())
    reduce(tensors)
    ranks = range(hvd.size())
    assert all((t == sum(i + rank for rank in ranks)).all() for i, t in enumerate(tensors))
    if hvd.rank() == 0:
        print(f"{title:<24}{1e6 * statistics.median(seconds[3:]):10.1f} us")


torch.set_num_threads(1)
hvd.init()
report("1 KiB", blocking, [256], 300)
report("16 MiB", blocking, [4 << 20], 21)
report("ResNet-50's gradients", all_at_once, resnet50_counts(), 11)
report("1000 tensors of 1 KiB", all_at_once, [256] * 1000, 11)
