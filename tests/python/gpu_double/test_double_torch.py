"""What PyTorch's adapters ask of a GPU. Both ranks have the same data, as the double needs."""

import collections
from unittest import mock

import horovod.torch as hvd
import pytest
import torch
import torch.distributed as dist

import fake_gpu
from adapter_support import small_buckets
from jobs import on_ranks
from ringfuse._comm.arrays import library_of
from torch_support import batch, flat_buckets, mlp, sgd


def pretend_to_be_on_a_gpu(rank):
    library, to_dlpack = library_of(torch.ones(1)), torch.utils.dlpack.to_dlpack
    library._to_dlpack = lambda tensor: fake_gpu.moved(to_dlpack(tensor), (2, 0))
    library._current_stream = lambda gpu: 0
    torch.Tensor.__dlpack_c_exchange_api__ = None  # The core would read them as they are.


@pytest.fixture(scope="module")
def torch_on_double(on_double):
    with on_double("aa") as job:
        job.run(pretend_to_be_on_a_gpu)
        yield job
        job.run(lambda rank: fake_gpu.assert_no_rule_was_broken())
        assert job.close() == 0


@pytest.mark.parametrize(("set_to_none", "frozen"), [(False, False), (True, False), (True, True)])
@on_ranks("torch_on_double")
def test_a_repeating_step_is_one_group_a_bucket_and_one_exchange(rank, set_to_none, frozen):
    def step(model, optimizer, number):
        optimizer.zero_grad(set_to_none)
        model(batch(0, number)).square().mean().backward()
        optimizer.step()

    model, alone = mlp(), mlp()
    model[0].bias.requires_grad = alone[0].bias.requires_grad = not frozen
    optimizer, plain = hvd.DistributedOptimizer(sgd(model.parameters())), sgd(alone.parameters())
    for number in range(5):
        step(alone, plain, number)
        with (
            small_buckets(),
            flat_buckets(),
            fake_gpu.counting("end_group", "allreduce", "copies") as counts,
            mock.patch("ringfuse.allreduce_", wraps=hvd.allreduce_) as blocking_exchanges,
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        ):
            step(model, optimizer, number)
        if number == 0:  # It plans the buckets, and moves the gradients there.
            continue
        buckets = optimizer._distribution.reducer._exchange.buckets
        assert 1 < len(buckets) < 6
        wanted = {"end_group": len(buckets), "allreduce": len(buckets)}
        assert counts == {**wanted, "copies": 0}
        assert blocking_exchanges.call_count == 1
        operators = collections.Counter(event.name for event in profile.events())
        of_several = sum(len(bucket.slots) > 1 for bucket in buckets)
        assert operators["aten::_foreach_copy_"] == set_to_none * of_several
    torch.testing.assert_close(list(model.parameters()), list(alone.parameters()))


@on_ranks("torch_on_double")
def test_the_back_end_writes_straight_to_the_callers_tensors(rank):
    dist.init_process_group("ringfuse")
    own, whole, share = torch.arange(6.0), torch.empty(12), torch.empty(3)
    dist.all_gather_into_tensor(whole, own)  # It sets NCCL up.
    with fake_gpu.counting("allocate", "copies") as counts:
        dist.all_gather_into_tensor(whole.zero_(), own)
        assert whole.tolist() == 2 * own.tolist()
        dist.all_gather_into_tensor(whole, whole.chunk(2)[rank].neg_())  # In place, as in FSDP.
        assert whole.tolist() == 2 * own.neg().tolist()
        with mock.patch.object(torch.Tensor, "copy_") as copy:
            dist.reduce_scatter_tensor(share, own, dist.ReduceOp.AVG)
        assert share.tolist() == own.chunk(2)[rank].tolist()
    assert counts == {"allocate": 0, "copies": 0}
    copy.assert_not_called()
    dist.destroy_process_group()


@on_ranks("torch_on_double")
def test_a_blocking_call_of_the_back_end_stays_on_the_callers_stream(rank):
    dist.init_process_group("ringfuse")
    own, whole = torch.ones(3), torch.empty(6)
    dist.all_reduce(own)  # It sets NCCL up.
    with fake_gpu.counting("wait") as counts:
        dist.all_reduce(own)
        dist.all_gather_into_tensor(whole, own)
    assert whole.tolist() == [4] * 6
    assert counts["wait"] <= 2  # Each may follow the launch before it.
    dist.destroy_process_group()


@on_ranks("torch_on_double")
def test_batch_normalization_allocates_nothing_outside_torch(rank):
    layer, values = hvd.SyncBatchNorm(4).double(), batch(0, 0)
    layer(values)
    with fake_gpu.counting("allocate") as counts:
        layer(values.requires_grad_()).sum().backward()
    assert counts == {"allocate": 0}


def test_adasum_takes_any_number_of_gpus_on_a_host(on_double):
    def check(rank):
        pretend_to_be_on_a_gpu(rank)
        model, alone = mlp(), mlp()
        with flat_buckets():
            optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), op=hvd.Adasum)
        for each, its_optimizer in (model, optimizer), (alone, sgd(alone.parameters())):
            each(batch(0, 0)).square().mean().backward()
            its_optimizer.step()
        torch.testing.assert_close(model.state_dict(), alone.state_dict())

    with on_double("aaa") as job:
        job.run(check)
