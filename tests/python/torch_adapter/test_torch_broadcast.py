"""Giving all ranks the root's model and optimizer."""

import copy

import horovod.torch as hvd
import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from torch_support import DEVICE, assert_same_on_all_ranks, draw, mlp, seeded

EXACTLY = {"rtol": 0, "atol": 0}


def awkward_model(seed):
    model = seeded(nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)), seed, torch.bfloat16)
    model.register_buffer("mask", draw(9, seed=seed) > 0)
    model.register_buffer("positions", torch.arange(seed, seed + 4, device=DEVICE).expand(1, -1))
    model.tied = model[0].bias
    model[1].num_batches_tracked += seed
    return model.to(memory_format=torch.channels_last)


def test_parameters_come_in_any_form_dtype_and_layout(torch_job):
    def case(rank):
        model, root = awkward_model(rank), awkward_model(1)
        hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        assert_close(model.state_dict(), root.state_dict(), check_stride=True, **EXACTLY)
        for form in nn.Module.named_parameters, nn.Module.parameters, lambda m: [*m.parameters()]:
            model = mlp(rank)
            hvd.broadcast_parameters(form(model), root_rank=1)
            assert_close(model.state_dict(), mlp(1).state_dict(), **EXACTLY)
        for message, params in ("not a Sequential", model), ("epoch is a int", {"epoch": 3}):
            with pytest.raises(ValueError, match=message):
                hvd.broadcast_parameters(params, 0)
        with pytest.raises(ValueError, match="invalid root rank"):
            hvd.broadcast_parameters(model.state_dict(), 7)
        with pytest.raises(hvd.HorovodInternalError, match=r"4\.\w+: Mismatched"):
            hvd.broadcast_parameters(mlp(outputs=1 + rank).state_dict(), 0)
        hvd.broadcast_parameters(model.state_dict(), 0)

    torch_job.run(case)


def stepped(model, optimizer, seed):
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter).copy_(draw(*parameter.shape, seed=seed))
    optimizer.step()
    return optimizer


def assert_same_state(got, expected):
    got, expected = got.state_dict(), expected.state_dict()
    assert repr(got["param_groups"]) == repr(expected["param_groups"])
    assert_close(got["state"], expected["state"], check_stride=True, **EXACTLY)


def test_only_the_root_loads_a_checkpoint(torch_job):
    def case(rank):
        saved = awkward_model(5)
        options = {"lr": 0.25, "betas": (0.5, 0.75), "weight_decay": 0.5, "amsgrad": True}
        checkpoint = stepped(saved, optim.AdamW(saved.parameters(), **options), 0)
        optim.lr_scheduler.StepLR(checkpoint, 1)
        model = awkward_model(rank)
        optimizer = hvd.DistributedOptimizer(optim.AdamW(model.parameters()))
        if rank == 0:
            model.load_state_dict(saved.state_dict())
            optimizer.load_state_dict(copy.deepcopy(checkpoint.state_dict()))
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        assert_close(model.state_dict(), saved.state_dict(), **EXACTLY)
        assert_same_state(optimizer, checkpoint)
        stepped(model, optimizer, rank)
        assert_same_on_all_ranks(model.parameters())

    torch_job.run(case)


def test_every_optimizer_whoever_has_state(torch_pair):
    def case(rank):
        kinds = "Adadelta Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop SGD"
        for kind in kinds.split():
            for with_state in {1}, {0}, {0, 1}:

                def make(rank, kind=kind, with_state=with_state):
                    model = mlp(rank)
                    optimizer = getattr(optim, kind)(model.parameters(), lr=0.1 + rank)
                    return stepped(model, optimizer, rank) if rank in with_state else optimizer

                optimizer = make(rank)
                hvd.broadcast_optimizer_state(optimizer, root_rank=1)
                assert_same_state(optimizer, make(1))

    torch_pair.run(case)


def test_state_of_any_shape_keeps_its_types(torch_pair):
    def case(rank):
        model = mlp(dtype=torch.bfloat16)
        optimizer, weight = optim.SGD(model.parameters(), lr=1), model[0].weight
        nested = {"master": [draw(2, seed=0), (3, None)], "sparse": draw(2, seed=1).to_sparse()}
        if rank == 0:
            optimizer.state[weight] = {"nested": nested, "mode": "fast"}
            optimizer.state["steps"] = 7
            optimizer.param_groups[0]["lr"] = torch.tensor(0.5)
        hvd.broadcast_optimizer_state(optimizer, 0)
        assert_close(optimizer.state[weight]["nested"], nested, **EXACTLY)
        assert (optimizer.state[weight]["mode"], optimizer.state["steps"]) == ("fast", 7)
        assert_close(optimizer.param_groups[0]["lr"], torch.tensor(0.5))

    torch_pair.run(case)


def test_a_fresh_optimizer_leaves_zero_gradients_and_the_weights_alone(torch_pair):
    def case(rank):
        model = seeded(nn.Sequential(nn.Embedding(3, 4, sparse=True), nn.Linear(4, 2)))
        model[1].bias.requires_grad_(False)
        before = copy.deepcopy(model.state_dict())
        hvd.broadcast_optimizer_state(optim.AdamW(model.parameters(), weight_decay=9), 0, model)
        assert_close(model.state_dict(), before, **EXACTLY)
        zeros = torch.zeros_like(model[1].weight)
        assert_close([p.grad for p in model.parameters()], [None, zeros, None])

    torch_pair.run(case)


def test_optimizers_that_cannot_be_broadcast(torch_pair):
    def case(rank):
        with pytest.raises(ValueError, match="LBFGS"):
            hvd.broadcast_optimizer_state(optim.LBFGS(mlp().parameters()), 0)
        with pytest.raises(hvd.HorovodInternalError, match="on rank 1 differ"):
            hvd.broadcast_optimizer_state(optim.Adam(mlp(outputs=1 + rank).parameters()), 0)

    torch_pair.run(case)
