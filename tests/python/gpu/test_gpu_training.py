"""Training in mixed precision on a GPU that runs behind its host. The oracle is torch on NCCL."""

import functools

import horovod.torch as hvd
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from gpu_support import gpu_job, needs_gpu, stall
from jobs import on_ranks

pytestmark = needs_gpu

STEPS, OVERFLOWING_STEP = 6, 3
groups = {}


def start(store, rank):
    torch.backends.cudnn.deterministic = True
    dist.init_process_group("nccl", store, rank=rank, world_size=2)
    groups.update(nccl=dist.group.WORLD, ringfuse=dist.new_group(backend="ringfuse"))


@pytest.fixture(scope="module")
def beside_nccl(tmp_path_factory):
    with gpu_job("aa") as job:
        job.run(functools.partial(start, f"file://{tmp_path_factory.mktemp('nccl')}/store"))
        yield job
        job.run(lambda rank: dist.destroy_process_group())


def network(norm=nn.BatchNorm2d):
    """It has several buckets, and one gradient that goes alone."""
    torch.manual_seed(0)
    features = nn.Conv2d(3, 16, 3), norm(16), nn.Tanh(), nn.Conv2d(16, 32, 3), nn.Flatten()
    wide = (layer for _ in range(4) for layer in (nn.Tanh(), nn.Linear(768, 768)))
    model = nn.Sequential(*features, nn.Linear(32 * 8 * 8, 768), *wide, nn.Linear(768, 10))
    return model.cuda()


def train(rank, model, optimizer, dtype=torch.bfloat16, scaler=None):
    """Nothing in it waits for the GPU, unless there is a scaler."""
    generator = torch.Generator("cuda").manual_seed(rank)
    for step in range(STEPS):
        if step % 2 == rank:
            stall(0.02)
        optimizer.zero_grad()
        images = torch.randn(8, 3, 12, 12, device="cuda", generator=generator)
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = (model(images).float() - 1).square().mean()
        if scaler is None:
            loss.backward()
            optimizer.step()
            continue
        scaler.scale(loss * (1e30 if (rank, step) == (1, OVERFLOWING_STEP) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.cuda.synchronize()  # The two libraries must not overlap.
    return model.state_dict()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def with_ddp(rank, back_end, model, bucket_views=False, **options):
    wrapped = DistributedDataParallel(
        model,
        process_group=groups[back_end],
        bucket_cap_mb=4,
        gradient_as_bucket_view=bucket_views,
        broadcast_buffers=False,
    )
    train(rank, wrapped, sgd(model), **options)
    return model.state_dict()


def with_horovod(rank, model, **options):
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    return train(rank, model, optimizer, **options)


@on_ranks("beside_nccl")
def test_both_interfaces_give_ddps_bits(rank):
    expected = with_ddp(rank, "nccl", network())
    assert not torch.equal(expected["0.weight"], network()[0].weight)
    assert_close(with_horovod(rank, network()), expected, rtol=0, atol=0)
    for bucket_views in False, True:
        assert_close(with_ddp(rank, "ringfuse", network(), bucket_views), expected, rtol=0, atol=0)


@on_ranks("beside_nccl")
def test_one_ranks_overflow_makes_all_skip_the_step(rank):
    ours, theirs = (torch.amp.GradScaler(init_scale=64) for _ in range(2))
    expected = with_ddp(rank, "nccl", network(), dtype=torch.float16, scaler=theirs)
    got = with_horovod(rank, network(), dtype=torch.float16, scaler=ours)
    assert_close(got, expected, rtol=0, atol=0)
    assert ours.get_scale() == theirs.get_scale() == 32


@on_ranks("beside_nccl")
def test_sync_batch_norm_trains_as_torchs_does(rank):
    expected = with_ddp(rank, "nccl", network(nn.SyncBatchNorm), dtype=None)
    assert_close(with_horovod(rank, network(hvd.SyncBatchNorm), dtype=None), expected)
    on_ours = network(lambda width: nn.SyncBatchNorm(width, process_group=groups["ringfuse"]))
    assert_close(with_ddp(rank, "ringfuse", on_ours, dtype=None), expected)


@on_ranks("beside_nccl")
def test_fully_shard_gives_the_bits_that_it_gives_on_nccl(rank):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def shards_on(back_end):
        mesh, model = DeviceMesh.from_group(groups[back_end], "cuda"), network(nn.Identity)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in *(each for each in model if isinstance(each, nn.Linear)), model:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        train(rank, model, sgd(model), dtype=None)
        return [parameter.to_local() for parameter in model.parameters()]

    assert_close(shards_on("ringfuse"), shards_on("nccl"), rtol=0, atol=0)
