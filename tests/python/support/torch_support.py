"""What the tests of `horovod.torch` share. RINGFUSE_TEST_DEVICE says where their tensors lie."""

import functools
import gc
import os
from contextlib import nullcontext
from unittest import mock

import horovod.torch as hvd
import pytest
import torch
from torch import nn, optim

from adapter_support import small_buckets

DEVICE = os.environ.get("RINGFUSE_TEST_DEVICE", "cpu")
STEPS = range(5)
# Momentum and decay move a weight whose gradient is zeros, but not one whose gradient is None.
sgd = functools.partial(optim.SGD, lr=0.03, momentum=0.9, weight_decay=0.1)


def start(rank):
    hvd.init()
    _choose_device(rank, hvd.size())


def set_torch_aside(rank):
    """Many tests collect garbage, and each time would walk all of torch's objects."""
    sgd(nn.Linear(1, 1).parameters())  # The first optimizer imports as much again.
    gc.freeze()


def start_distributed(rank):
    torch.distributed.init_process_group("ringfuse")
    _choose_device(rank, torch.distributed.get_world_size())


def _choose_device(rank, size):
    if DEVICE == "cuda":
        choose_gpu(rank, size)


def choose_gpu(rank, size):
    """NCCL lets ranks share a GPU if it is told that they are on different hosts."""
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.backends.cudnn.allow_tf32 = False
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if size > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_IB_DISABLE="1")


def draw(*shape, seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(DEVICE, dtype)


def seeded(module, seed=0, dtype=torch.float64):
    module = module.to(DEVICE, dtype)
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter.copy_(draw(*parameter.shape, seed=100 * seed + index) / 2)
    return module


def mlp(seed=0, outputs=4, dtype=torch.float64):
    layers = nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, outputs)
    return seeded(nn.Sequential(*layers), seed, dtype)


def batch(rank, step, *shape, dtype=torch.float64):
    return draw(*(shape or (3, 4)), seed=1000 * step + rank + 7, dtype=dtype)


def assert_same_on_all_ranks(tensors):
    first, *others = hvd.allgather_object([tensor.detach().cpu() for tensor in tensors])
    for theirs in others:
        torch.testing.assert_close(theirs, first, rtol=0, atol=0, equal_nan=True)


class OneProcess:
    """The oracle: a training loop with a plain optimizer, on the batches of all ranks."""

    def __init__(self, op=hvd.Average):
        self.op, self.ranks = op, range(hvd.size())
        self.divisor = hvd.size() if op == hvd.Average else 1

    def wrap(self, optimizer, model=None, **options):
        return optimizer

    def total(self, of_rank):
        return sum(map(of_rank, self.ranks)) / self.divisor

    def loss(self, model, step):
        return self.total(lambda rank: (model(batch(rank, step)) - 1).square().mean())

    def join(self):
        pass


class OneRank(OneProcess):
    """The same loop on a rank, with its own batches."""

    def __init__(self, op=hvd.Average):
        self.op, self.ranks, self.divisor = op, [hvd.rank()], 1

    def wrap(self, optimizer, model=None, **options):
        names = None if model is None else model.named_parameters()
        return hvd.DistributedOptimizer(optimizer, names, op=self.op, **options)

    def join(self):
        hvd.join()


def flat_buckets():
    """Lays gradients out as on a GPU."""
    return mock.patch("ringfuse.torch._buckets.is_on_gpu", return_value=True)


def assert_trains_like_one_process(loop, op=hvd.Average, tolerance=1e-9):
    """`loop(world)` trains, and returns the module that it trained."""
    expected = list(loop(OneProcess(op)).parameters())
    for buckets in [nullcontext] + [flat_buckets] * (DEVICE == "cpu"):
        with small_buckets(), buckets():
            got = list(loop(OneRank(op)).parameters())
        assert_same_on_all_ranks(got)
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
        assert [p.stride() for p in got] == [p.stride() for p in expected]


def train(world, model, optimizer, steps=STEPS):
    for step in steps:
        optimizer.zero_grad()
        world.loss(model, step).backward()
        optimizer.step()
    return model


def fresh(world, kind=sgd, **options):
    model = mlp()
    return model, world.wrap(kind(model.parameters()), model, **options)


def variant(loop, marks=(), **options):
    name = " ".join([loop.__name__, *map(str, options.values())])
    return pytest.param(functools.partial(loop, **options), id=name, marks=marks)
