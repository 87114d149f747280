"""A call that one rank refuses fails on all, and the ranks stay in step."""

import pickle

import horovod.torch as hvd
import numpy as np
import pytest
import torch
import torch.distributed as dist

import ringfuse as rf
from adapter_support import assert_keeps_place, process_set_of
from jobs import on_ranks


class Failing:
    @staticmethod
    def compress(tensor):
        raise KeyError("no codec")


NUMPY_CALLS = {
    "byte order": lambda x, bad, **k: rf.allreduce(x.astype(">f8") if bad else x, **k),
    "op": lambda x, bad, **k: rf.allreduce_(x, op=9 if bad else rf.Average, **k),
    "scale": lambda x, bad, **k: rf.allreduce(x, prescale_factor="1" if bad else 1, **k),
    "compressor": lambda x, bad, **k: rf.allreduce(
        x, compression=Failing if bad else rf.Compression.none, **k
    ),
    "asynchronous": lambda x, bad, **k: rf.synchronize(rf.allreduce_async(None if bad else x, **k)),
    "expanded": lambda x, bad, **k: rf.allreduce_(
        np.lib.stride_tricks.as_strided(x, strides=[0]) if bad else x, **k
    ),
    "no list": lambda x, bad, **k: rf.grouped_allreduce(3 if bad else [x], **k)[0],
    "twice": lambda x, bad, **k: rf.grouped_allreduce_([x, x if bad else x.copy()], **k)[0],
    "root": lambda x, bad, **k: rf.broadcast(x, "0" if bad else 0, **k),
    "rows": lambda x, bad, **k: rf.allgather(x.astype(object) if bad else x, **k),
    "splits": lambda x, bad, **k: rf.alltoall(x, [0.5] if bad else None, **k),
    "share": lambda x, bad, **k: rf.reducescatter(x, op=9 if bad else rf.Average, **k),
    "object": lambda x, bad, **k: rf.broadcast_object(x, 0.5 if bad else 0, **k),
}


@pytest.mark.parametrize("name", [None, "step"])
@on_ranks("torch_trio")
def test_in_numpy(rank, name):
    for call in NUMPY_CALLS.values():
        assert_keeps_place(lambda x, bad, call=call: call(x, bad, name=name), np.array)


@on_ranks("torch_trio")
def test_in_a_subset_and_with_a_name_that_is_none(rank):
    assert_keeps_place(lambda x, bad: rf.allreduce(x, name=3 if bad else None), np.array)
    with process_set_of([0, 1]) as members:
        if members.included():
            op = {False: rf.Average, True: rf.Adasum}
            assert_keeps_place(
                lambda x, bad: rf.allreduce(x, op=op[bad], process_set=members), np.array
            )


@on_ranks("torch_trio")
def test_a_name_in_flight_is_refused_in_its_place(rank):
    first = rf.allreduce_async(np.ones(2), name="x")
    if rank == 1:
        with pytest.raises(ValueError, match="same name"):
            rf.allreduce_async(np.full(2, 10.0), name="x")
    assert rf.synchronize(first).tolist() == [1, 1]
    if rank != 1:
        with pytest.raises(rf.MismatchError, match=r"rank 1 has one that was refused.*same name"):
            rf.allreduce(np.full(2, 10.0), name="x")
    assert rf.allreduce(np.full(2, 100.0), name="x").tolist() == [100, 100]


@on_ranks("torch_trio")
def test_in_torch(rank):
    def parameters(x, bad):
        hvd.broadcast_parameters({"a": x.clone(), "b": 3 if bad else x}, 0)
        return x

    def one_sparse(x, bad):
        hvd.broadcast_parameters([x.to_sparse() if bad else x.clone(), x], 0)
        return x

    def sparse(x, bad):
        return hvd.sparse_allreduce_async(
            x if bad else x.to_sparse(), "s", hvd.Average
        )().to_dense()

    def normalized(x, bad):
        layer = hvd.SyncBatchNorm(1, momentum=1.0).double()
        layer(x if bad else x[:, None])
        return layer.running_mean

    def with_gradient(x, bad):
        return hvd.allreduce(
            x.requires_grad_(), compression="fp16" if bad else hvd.Compression.none
        )

    for call in parameters, one_sparse, sparse, normalized, with_gradient:
        assert_keeps_place(call, torch.tensor)


@on_ranks("distributed_job")
def test_in_torch_distributed(rank):
    def gathered(x, bad):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size() + bad)]
        dist.group.WORLD.allgather([parts], [x]).wait()
        return parts[0]

    def summed(x, bad):
        dist.all_reduce(x[:1].expand(6) if bad else x, dist.ReduceOp.AVG)
        return x

    for call in gathered, summed:
        assert_keeps_place(call, torch.tensor, rank)


@on_ranks("distributed_job")
def test_a_wait_for_the_last_work_frees_the_tensors_of_the_earlier_ones(rank):
    first, second = torch.ones(2), torch.ones(2)
    for _ in range(2):
        dist.all_reduce(first, async_op=True)
        dist.all_reduce(second, async_op=True).wait()
    assert first.tolist() == [dist.get_world_size() ** 2] * 2


def test_a_guarded_function_is_still_pickled_by_name_and_documented():
    assert pickle.loads(pickle.dumps(rf.allreduce)) is rf.allreduce
    assert "postscale_factor" in rf.allreduce.__doc__
