"""Gradients that the script changes between backward and `step`."""

from unittest import mock

import horovod.torch as hvd
import pytest
import torch
from torch import nn

from jobs import on_ranks
from ringfuse.torch import _buckets
from torch_support import DEVICE, STEPS, assert_trains_like_one_process, batch, fresh


def test_gradients_that_ranks_edit_differently_are_averaged(torch_job):
    def loop(world):
        model, optimizer = fresh(world)
        for step in STEPS:
            optimizer.zero_grad()
            world.loss(model, step).backward()
            if step % 2:
                model[0].bias.grad += world.total(lambda rank, s=step: batch(rank, s, 5))
            elif 1 in world.ranks:
                model[2].bias.grad = model[2].bias.grad + 1 / world.divisor
            optimizer.step()
        return model

    torch_job.run(lambda rank: assert_trains_like_one_process(loop))


@on_ranks("torch_job")
def test_only_gradients_that_differ_after_an_edit_are_sent_again(rank):
    """One rank changes one element, or the signs of two, at each place of the hash in turn."""
    if DEVICE == "cuda":
        pytest.skip("only gradients on the CPU are hashed")
    shapes = {"same": (37,), "edited": (37,), "strided": (2, 3, 2, 2), "dropped": (3,)}
    weights = {name: nn.Parameter(torch.ones(shape)) for name, shape in shapes.items()}
    weights["strided"].data = weights["strided"].data.to(memory_format=torch.channels_last)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights.values(), 0), weights.items())
    distinct = torch.arange(24.0).view(shapes["strided"])
    for places in [[i] for i in range(37)] + [[i, i + 16] for i in range(16)]:
        optimizer.zero_grad()
        sum(weight.sum() for weight in weights.values()).backward()
        for weight in weights.values():
            weight.grad.mul_(6)
        weights["strided"].grad += distinct
        if rank == 1:
            weights["edited"].grad[places] *= -1
            weights["strided"].grad = weights["strided"].grad.contiguous()
            weights["dropped"].grad = None
        with mock.patch.object(_buckets, "start_in_place", wraps=_buckets.start_in_place) as sent:
            optimizer.step()
        assert sorted(len(t) for call in sent.call_args_list for t in call.args[1]) == [3, 37]
        wanted = {name: torch.full(shape, 6.0) for name, shape in shapes.items()}
        wanted["edited"][places] -= 12 / hvd.size()
        wanted["strided"] += distinct
        wanted["dropped"] -= 6 / hvd.size()
        torch.testing.assert_close({name: w.grad for name, w in weights.items()}, wanted)


def test_an_edit_through_data_is_averaged_too(torch_job):
    def loop(world):
        model, optimizer = fresh(world)
        for step in STEPS:
            optimizer.zero_grad()
            world.loss(model, step).backward()
            model[2].weight.grad.data.add_(world.total(lambda rank, s=step: batch(rank, s, 5, 5)))
            optimizer.step()
        return model

    if DEVICE == "cuda":
        pytest.skip("only gradients on the CPU are sampled")
    torch_job.run(lambda rank: assert_trains_like_one_process(loop))
