"""What loops do to gradients, each against one process on the batches of all ranks."""

import functools
import warnings

import horovod.torch as hvd
import pytest
import torch
from torch import nn, optim

from torch_support import (
    DEVICE,
    STEPS,
    assert_trains_like_one_process,
    batch,
    fresh,
    mlp,
    sgd,
    train,
    variant,
)


def every_optimizer_of_torch(world):
    kinds = [k for k in vars(optim).values() if isinstance(k, type) and k is not optim.Optimizer]
    special = "LBFGS", "SparseAdam", "Muon"
    usual = [kind for kind in kinds if issubclass(kind, optim.Optimizer)]
    makers = [functools.partial(k, lr=0.01) for k in usual if k.__name__ not in special]
    assert len(makers) >= 11
    return nn.ModuleList(train(world, *fresh(world, kind), range(2)) for kind in makers)


def every_way_to_zero_gradients(world):
    model, optimizer = fresh(world)
    keep = {"set_to_none": False}
    ways = [optimizer.zero_grad, model.zero_grad]
    ways += [functools.partial(way, **keep) for way in ways] + [lambda: None]
    for step, zero in enumerate(ways * 2):
        world.loss(model, step).backward()
        optimizer.step()
        zero()
    return model


def clipping_with_no_synchronize(world):
    model, optimizer = fresh(world)
    for step in STEPS:
        optimizer.zero_grad()
        world.loss(model, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        optimizer.step()
    return model


def accumulation(world, declared):
    model, optimizer = fresh(world, backward_passes_per_step=declared)
    for step, passes in enumerate([3, 3, 1, 2, 5, 3]):
        for part in range(passes):
            world.loss(model, 10 * step + part).backward()
        optimizer.step()
        model.zero_grad()
    return model


def passes_that_reach_different_layers(world):
    model, optimizer = fresh(world)
    for step in STEPS:
        optimizer.zero_grad()
        world.loss(model, step).backward()
        world.loss(model[:2], step + 10).backward()
        optimizer.step()
    return model


def gradients_that_are_thrown_away(world):
    model, optimizer = fresh(world)
    for step in STEPS:
        world.loss(model, step + 10).backward()
        (model if step % 2 else optimizer).zero_grad()
        world.loss(model, step).backward()
        optimizer.step()
    return model


def gradients_set_by_hand(world):
    model, optimizer = fresh(world)
    for step in STEPS:
        gradients = torch.autograd.grad(world.loss(model, step), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients):
            parameter.grad = gradient
        optimizer.step()
    return model


def a_gradient_penalty(world):
    model, optimizer = fresh(world)

    def loss(rank):
        fit = model(batch(rank, step)).square().mean()
        slopes = torch.autograd.grad(fit, list(model.parameters()), create_graph=True)
        return fit + 0.1 * sum(slope.square().sum() for slope in slopes)

    for step in STEPS:  # noqa: B007
        optimizer.zero_grad()
        world.total(loss).backward()
        world.total(loss).backward()
        optimizer.step()
    return model


def closures(world):
    line_search = functools.partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    models = nn.ModuleList()
    for kind in sgd, line_search:
        model, optimizer = fresh(world, kind)

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss = world.loss(model, 0)
            loss.backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure=closure)
        models.append(model)
    return models


def schedulers_made_before_and_after_wrapping(world):
    model = mlp()
    plain = sgd(model.parameters())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*step.*")
        schedulers = [optim.lr_scheduler.StepLR(plain, 2, 0.5)]
        optimizer = world.wrap(plain, model)
        schedulers.append(optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
        for step in STEPS:
            train(world, model, optimizer, [step])
            optimizer.load_state_dict(optimizer.state_dict())
            for scheduler in schedulers:
                scheduler.step()
    return model


def a_loss_scaler_that_sees_one_rank_overflow(world, passes):
    scaler = torch.amp.GradScaler(DEVICE)
    model, optimizer = fresh(world, backward_passes_per_step=passes)
    for step in STEPS:
        optimizer.zero_grad()
        poison = float("inf") if step == 2 and 1 in world.ranks else 1
        scaler.scale(world.loss(model, step) * poison).backward()
        if passes == 1 and step % 2 == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    return model


NEEDS_SCALER = pytest.mark.skipif(torch.__version__ < "2.3", reason="torch.amp has no GradScaler")
LOOPS = [
    variant(every_optimizer_of_torch),
    variant(every_way_to_zero_gradients),
    variant(clipping_with_no_synchronize),
    variant(accumulation, declared=1),
    variant(accumulation, declared=3),
    variant(passes_that_reach_different_layers),
    variant(gradients_that_are_thrown_away),
    variant(gradients_set_by_hand),
    variant(a_gradient_penalty),
    variant(closures),
    variant(schedulers_made_before_and_after_wrapping),
    variant(a_loss_scaler_that_sees_one_rank_overflow, NEEDS_SCALER, passes=1),
    variant(a_loss_scaler_that_sees_one_rank_overflow, NEEDS_SCALER, passes=2),
]


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
@pytest.mark.parametrize("loop", LOOPS)
def test_it_trains_as_one_process_does(torch_job, loop, op):
    torch_job.run(lambda rank: assert_trains_like_one_process(loop, op))
