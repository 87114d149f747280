"""Checks each collective on tensors of many long messages, before and after the link is timed."""

import numpy as np

import ringfuse as rf

rf.init()
rank, size = rf.rank(), rf.size()
inputs = [np.random.default_rng(each).integers(100, size=(size, 700_001)) for each in range(size)]
inputs = [each.astype(np.float32) for each in inputs]
mine, total = inputs[rank], sum(inputs)
for _ in range(4):
    assert np.array_equal(rf.allreduce(mine, op=rf.Sum), total)
    assert np.array_equal(rf.reducescatter(mine, op=rf.Sum)[0], total[rank])
    assert np.array_equal(rf.broadcast(mine, 1), inputs[1])
    assert np.array_equal(rf.allgather(mine), np.concatenate(inputs))
    assert np.array_equal(rf.alltoall(mine), [each[rank] for each in inputs])
    rounded = rf.allreduce(mine, op=rf.Sum, compression=rf.Compression.int8)
    assert 0 < abs(rounded - total).max() < 2 * total.max() / 120
print("checked")
