"""Stock DDP and its kin on the ringfuse back end, against one process or against Gloo."""

import contextlib
import runpy
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from jobs import ROOT
from torch_support import DEVICE, STEPS, batch, mlp, seeded, sgd

TINY_BUCKETS = {"bucket_cap_mb": 1e-4}


def loss(model, rank, step):
    return (model(batch(rank, step)) - 1).square().mean()


def train(model, ranks, steps=STEPS, make_optimizer=sgd):
    optimizer = make_optimizer(model.parameters())
    for step in steps:
        optimizer.zero_grad()
        (sum(loss(model, rank, step) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
    return list(model.parameters())


class Branches(nn.Module):
    """Each batch takes one branch, and none takes the last."""

    def __init__(self, seed):
        super().__init__()
        self.branches = nn.ModuleList(mlp(seed + index) for index in range(3))
        self.register_buffer("used", torch.tensor([seed == 0], device=DEVICE))

    def forward(self, x):
        return self.branches[int(x.sum() > 0)](x) * self.used


class Lookup(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.table, self.head = seeded(nn.Embedding(9, 4, sparse=True), seed), mlp(seed)

    def forward(self, x):
        return self.head(self.table((3 * x).long() % 9))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (mlp, {}),
        (mlp, TINY_BUCKETS),
        (mlp, {**TINY_BUCKETS, "gradient_as_bucket_view": True}),
        (mlp, {"static_graph": True}),
        (Branches, {**TINY_BUCKETS, "find_unused_parameters": True}),
        (Lookup, {}),
    ],
)
def test_it_trains_as_one_process_does(distributed_job, make, options):
    def case(rank):
        plain = {"make_optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.1)}
        got = train(DistributedDataParallel(make(rank), **options), [rank], **plain)
        assert_close(got, train(make(0), range(dist.get_world_size()), **plain))

    distributed_job.run(case)


def test_it_trains_within_a_group(mpirun_trio):
    def case(rank):
        group = dist.new_group([1, 2])
        if rank > 0:
            model = DistributedDataParallel(mlp(rank), process_group=group)
            assert_close(train(model, [rank]), train(mlp(1), [1, 2]))

    mpirun_trio.run(case)


def test_a_bucket_is_reduced_while_backward_runs(distributed_job):
    def case(rank):
        model = DistributedDataParallel(mlp(outputs=40_000))  # The first bucket closes at 1 MiB.
        futures, seen = [], []

        def hook(state, bucket):
            futures.append(default_hooks.allreduce_hook(None, bucket))
            return futures[-1]

        model.register_comm_hook(None, hook)
        train(model, [rank], [0, 1])  # DDP orders its buckets after the first step.
        futures.clear()
        model.module[0].weight.register_hook(lambda _: seen.append(futures[0].wait()))
        train(model, [rank], [2])
        assert len(seen) == 1

    distributed_job.run(case)


def accumulated(model, rank, group):
    for step in range(3):
        with model.no_sync() if step < 2 else contextlib.nullcontext():
            loss(model, rank, step).backward()
    return [parameter.grad for parameter in model.parameters()]


def uneven(model, rank, group):
    with model.join():
        return train(model, [rank], range(2 + 2 * rank))


def uneven_over_the_ranks_left(model, rank, group):
    with model.join(divide_by_initial_world_size=False):
        return train(model, [rank], range(2 + 2 * rank))


def in_float16(model, rank, group):
    model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    return train(model, [rank])


def low_rank(model, rank, group):
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model, [rank])


def sharded_optimizer(model, rank, group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make_optimizer(parameters):
        return ZeroRedundancyOptimizer(list(parameters), torch.optim.Adam, group, lr=0.01)

    return train(model, [rank], make_optimizer=make_optimizer)


@pytest.mark.parametrize(
    "loop",
    [accumulated, uneven, uneven_over_the_ranks_left, in_float16, low_rank, sharded_optimizer],
)
def test_it_gives_the_numbers_of_gloo(torchrun_pair, loop):
    def case(rank):
        got, expected = (
            loop(DistributedDataParallel(mlp(rank), process_group=group), rank, group)
            for group in (dist.group.WORLD, dist.new_group(backend="gloo"))
        )
        assert_close(got, expected)

    torchrun_pair.run(case)


def test_a_rank_that_leaves_fails_the_others_backward(torchrun_pair):
    def case(rank):
        group = dist.new_group()
        model = DistributedDataParallel(mlp(), process_group=group)
        train(model, [rank], [0, 1])
        pending = loss(model, rank, 2)
        if rank == 1:
            group.shutdown()
            return
        with pytest.raises(RuntimeError, match="shut down"):
            pending.backward()

    torchrun_pair.run(case)


def test_fully_shard_and_functional_collectives(torchrun_pair):
    if torch.__version__ < "2.8":
        pytest.skip("they reach a process group that is written in Python only in later releases")

    def case(rank):
        from torch.distributed._functional_collectives import all_reduce
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        total = all_reduce(batch(rank, 0), "sum", dist.group.WORLD)
        assert_close(total + 0, batch(0, 0) + batch(1, 0))
        model = fully_shard(mlp(), mesh=DeviceMesh.from_group(dist.group.WORLD, DEVICE))
        assert_close([p.full_tensor() for p in train(model, [rank])], train(mlp(), [0, 1]))

    torchrun_pair.run(case)


def test_the_example_learns(torch_pair):
    def case(rank):
        arguments = ["example", "--epochs=1", "--limit=4000", "--batch-size=32"]
        with mock.patch.object(sys, "argv", arguments), mock.patch("builtins.print") as printed:
            runpy.run_path(str(ROOT / "examples/fashion_mnist_ddp.py"), run_name="__main__")
        return [call.args[0] for call in printed.call_args_list]

    [line], silence = torch_pair.run(case)
    assert not silence
    assert line.startswith("epoch 1 on 2 ranks")
    assert float(line.split()[-1]) > 0.7
