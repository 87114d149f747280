"""What loops do to models and optimizers, each against one process on all ranks' batches."""

import copy
import io
import random

import horovod.torch as hvd
import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from torch_support import (
    DEVICE,
    STEPS,
    assert_trains_like_one_process,
    batch,
    draw,
    fresh,
    mlp,
    seeded,
    sgd,
    train,
    variant,
)


def freezing_and_unfreezing(world):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = world.wrap(sgd(model.parameters()), model)
    for step, frozen in enumerate([0, 0, None, None, 4, 4, 2, None]):
        for index in 0, 2, 4:
            model[index].requires_grad_(index != frozen)
        optimizer.zero_grad()
        world.loss(model, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    return model


def parameters_added_and_removed(world):
    model = mlp()
    optimizer = world.wrap(sgd(model[4].parameters()), model[4])
    changes = [
        lambda: optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.01}),
        lambda: optimizer.param_groups[0]["params"].append(model[0].bias),
        lambda: optimizer.param_groups.pop(),
    ]
    for change in changes:
        train(world, model, optimizer, range(2))
        model.zero_grad()
        change()
    return train(world, model, optimizer)


def parameters_that_only_some_ranks_use(world):
    model = nn.ModuleList(mlp(seed) for seed in range(5))
    optimizer = world.wrap(sgd(model.parameters()), model)
    for step in range(8):
        optimizer.zero_grad()
        world.total(lambda r, s=step: model[(r + s // 2) % 4](batch(r, s)).sum()).backward()
        optimizer.step()
        assert model[4][0].weight.grad is None
    return model


def ranks_that_make_different_numbers_of_passes(world):
    model, optimizer = fresh(world)
    for step in STEPS:
        optimizer.zero_grad()
        for rank in world.ranks:
            for part in range((rank + step) % 3):
                (model(batch(rank, 10 * step + part)).square().mean() / world.divisor).backward()
        optimizer.step()
    return model


def ranks_that_reach_different_optimizers(world):
    models = nn.ModuleList([mlp(0), mlp(1)])
    optimizers = [world.wrap(sgd(model.parameters()), model) for model in models]
    for step in range(8):
        models.zero_grad()
        world.total(lambda r, s=step: models[r * (s // 2) % 2](batch(r, s)).sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
    return models


def a_gan(world):
    generator, critic = mlp(0), mlp(1, outputs=1)  # With the same names for their layers.
    improve_g, improve_c = (world.wrap(sgd(m.parameters()), m) for m in (generator, critic))
    for step in STEPS:
        (improve_c if step % 2 else critic).zero_grad()
        world.loss(critic, step).backward()
        world.loss(lambda noise: -critic(generator(noise).detach()), step + 10).backward()
        improve_c.step()
        for turn in 20, 30:
            improve_g.zero_grad()
            world.loss(nn.Sequential(generator, critic), step + turn).backward()
            improve_g.step()
    return nn.ModuleList([generator, critic])


def two_optimizers_that_share_a_layer(world):
    trunk, *heads = models = nn.ModuleList(mlp(seed) for seed in range(3))
    tasks = [nn.Sequential(trunk, head) for head in heads]
    optimizers = [world.wrap(sgd(task.parameters()), task) for task in tasks]
    for step in range(6):
        train(world, tasks[step % 2], optimizers[step % 2], [step])
    return models


def an_optimizer_that_is_replaced(world):
    model, first = fresh(world)
    train(world, model, first)
    return train(world, model, world.wrap(optim.Adam(model.parameters()), model))


def wrapping_after_some_steps(world):
    model = mlp()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    model(draw(3, 4, seed=1)).sum().backward()
    optimizer.step()
    return train(world, model, world.wrap(optimizer))


def copies_and_pickles(world):
    model, optimizer = fresh(world)
    optim.lr_scheduler.StepLR(optimizer, 1)
    train(world, model, optimizer)
    if 0 in world.ranks:
        copy.deepcopy((model, optimizer))
    copied = train(world, *copy.deepcopy((model, optimizer)))
    file = io.BytesIO()
    torch.save((model, optimizer), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    return nn.ModuleList([copied, train(world, *loaded, range(3)), model])


def a_model_that_changes_dtype(world):
    model = mlp(dtype=torch.float32)
    optimizer = world.wrap(sgd(model.parameters()), model)
    return train(world, model.double(), optimizer)


def parameters_in_another_order_on_each_rank(world):
    model = mlp()
    parameters, turn = list(model.parameters()), world.ranks[0]
    return train(world, model, world.wrap(sgd(parameters[turn:] + parameters[:turn]), model))


def checkpointing_with_shared_weights(world, reentrant):
    model, optimizer = fresh(world)

    def forward(x):
        x = model[0](x)
        for _ in range(2):
            x = checkpoint(model[1:3], x, use_reentrant=reentrant)
        return checkpoint(model[3:], model[2](x), use_reentrant=reentrant)

    for step in STEPS:
        optimizer.zero_grad()
        world.loss(forward, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    return model


def a_pass_that_fails_halfway(world):
    model, optimizer = fresh(world)
    train(world, model, optimizer)

    def forward(x):
        x = model[:2](x)
        x.register_hook(lambda _: 1 / 0)
        return model[2:](x)

    with pytest.raises(ZeroDivisionError):
        world.loss(forward, 9).backward()
    return train(world, model, optimizer)


def complex_weights(world):
    model = nn.ParameterList([torch.complex(draw(3, seed=0), draw(3, seed=1))])
    optimizer = world.wrap(sgd(model.parameters()), model)
    for step in STEPS:
        optimizer.zero_grad()
        world.total(lambda r, s=step: (model[0].conj() * batch(r, s, 3)).abs().sum()).backward()
        optimizer.step()
    return model


def sparse_embeddings(world, **options):
    model = seeded(nn.ModuleList(nn.Embedding(9, 4, sparse=True) for _ in range(3)))
    optimizer = world.wrap(optim.Adagrad(model.parameters(), lr=0.1), model, **options)

    def loss(rank):
        words = torch.tensor([rank, step, step], device=DEVICE)
        fit = (model[rank % 2](words) - batch(rank, step)).square().sum()
        return fit + model[0].weight.sum() if (rank, step) == (1, 3) else fit  # Dense, this once.

    for step in STEPS:
        optimizer.zero_grad()
        for _ in range(1 + step % 2):
            world.total(loss).backward()
        optimizer.step()
        assert model[1].weight.grad.is_sparse
    return model


def ranks_that_run_out_of_data_and_join(world):
    model = seeded(nn.Sequential(nn.Embedding(9, 4, sparse=True), *mlp()))
    optimizer = world.wrap(optim.SGD(model.parameters(), lr=0.05, momentum=0.5), model)
    for lengths in [2, 3, 5], [4, 0, 1]:
        for step in range(max(lengths[rank] for rank in world.ranks)):
            optimizer.zero_grad()
            layers = model[: 4 if step > 1 else None]  # So the plan changes while some have joined.
            words = {r: torch.tensor([r, step], device=DEVICE) for r in world.ranks}
            losses = [layers(words[r]).square().sum() for r in words if step < lengths[r]]
            (sum(losses) / world.divisor).backward()
            nn.utils.clip_grad_value_(model[1:].parameters(), 0.5)
            optimizer.step()
        world.join()
    return model


def random_loop(world, seed):
    """Ranks reach different parameters and optimizers, with anything between the passes."""
    choose = random.Random(seed)
    models = nn.ModuleList(mlp(k) for k in range(3))
    declared = choose.randint(1, 3)
    # With several optimizers, ranks that part ways must keep to the passes that they declared.
    owned, most = ([models[:2], models[2]], declared) if seed % 2 else ([models], 4)
    optimizers = [
        world.wrap(sgd(m.parameters()), m, backward_passes_per_step=declared) for m in owned
    ]
    for step in range(12):
        for model, optimizer in zip(owned, optimizers):
            choose.choice([model, optimizer]).zero_grad(set_to_none=choose.random() < 0.7)
        for model in models:
            choose.choice([model[0], model[2]]).requires_grad_(choose.random() < 0.7)
        for part in range(choose.randint(1, most)):
            used = [choose.sample(range(3), choose.randint(1, 3)) for _ in range(hvd.size())]
            used = used if choose.random() < 0.5 else used[:1] * len(used)
            world.total(
                lambda r, used=used, s=4 * step + part: sum(
                    models[k](batch(r, s)).sin().mean() for k in used[r]
                )
            ).backward()
        for optimizer in choose.sample(optimizers, len(owned)):
            optimizer.step()
    return models


LOOPS = [
    variant(freezing_and_unfreezing),
    variant(parameters_added_and_removed),
    variant(parameters_that_only_some_ranks_use),
    variant(ranks_that_make_different_numbers_of_passes),
    variant(ranks_that_reach_different_optimizers),
    variant(a_gan),
    variant(two_optimizers_that_share_a_layer),
    variant(an_optimizer_that_is_replaced),
    variant(wrapping_after_some_steps),
    variant(copies_and_pickles),
    variant(a_model_that_changes_dtype),
    variant(parameters_in_another_order_on_each_rank),
    variant(checkpointing_with_shared_weights, reentrant=True),
    variant(checkpointing_with_shared_weights, reentrant=False),
    variant(a_pass_that_fails_halfway),
    variant(complex_weights),
    *(variant(random_loop, seed=seed) for seed in range(6)),
    variant(sparse_embeddings),
    variant(sparse_embeddings, sparse_as_dense=True),
    variant(ranks_that_run_out_of_data_and_join),
]


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
@pytest.mark.parametrize("loop", LOOPS)
def test_it_trains_as_one_process_does(torch_job, loop, op):
    torch_job.run(lambda rank: assert_trains_like_one_process(loop, op))
