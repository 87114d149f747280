"""One rank has all its gradients and goes ahead, while another does something else."""

import gc

import horovod.torch as hvd
import pytest
import torch

import ringfuse as rf
from jobs import Job
from torch_support import OneRank, assert_trains_like_one_process, batch, fresh, mlp, start, train


def test_a_rank_that_skipped_backward_follows_though_it_has_wrapped_another_optimizer(torch_pair):
    def loop(world):
        def backward_on_rank_0(module):
            if 0 in world.ranks:
                (module(batch(0, 9)).sum() / world.divisor).backward()

        gc.collect()  # Other tests' optimizers.
        model, optimizer = fresh(world)
        train(world, model, optimizer)
        optimizer.zero_grad()
        backward_on_rank_0(model)
        other = mlp(1)
        second = world.wrap(torch.optim.SGD(other.parameters(), 0.1))
        backward_on_rank_0(other)
        second.step()
        optimizer.step()
        return torch.nn.ModuleList([model, other])

    torch_pair.run(lambda rank: assert_trains_like_one_process(loop))


@pytest.mark.full
def test_a_rank_with_a_parameter_of_its_own_gets_an_error():
    def case(rank):
        model, optimizer = fresh(world := OneRank())
        train(world, model, optimizer)
        if rank == 1:
            optimizer.add_param_group({"params": mlp(1).parameters()})
        error, message = [(rf.ShutdownError, "rank 1"), (rf.MismatchError, "other parameters")][
            rank
        ]
        with pytest.raises(error, match=message):
            train(world, model, optimizer)
        hvd.shutdown()

    with Job("aa", init=False) as job:
        job.run(start)
        job.run(case)
