"""Times a small sum for a rank that comes when the others have long been waiting."""

import random
import statistics
import time

import horovod.torch as hvd
import torch

from racing import report, slowest

hvd.init()
random.seed(0)
times = []
for _ in range(15):
    hvd.barrier()
    is_late, one = hvd.rank() == 0, torch.ones(1)
    time.sleep(random.uniform(0.3, 0.4) * is_late)
    start = time.perf_counter()
    assert hvd.allreduce_(one, op=hvd.Sum) == hvd.size()
    hvd.barrier()  # Until all have the sum.
    times.append(slowest((time.perf_counter() - start) * is_late))
report("late", 4, {"ringfuse": 1e6 * statistics.median(times)})
