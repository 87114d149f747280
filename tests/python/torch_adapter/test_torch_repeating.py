"""A pass that repeats waits for its buckets alone. A rank may still break the pattern."""

import contextlib
import gc
import random
import time
from unittest import mock

import horovod.torch as hvd
import pytest
import torch
from torch import nn

import ringfuse as rf
from adapter_support import small_buckets
from jobs import Job, on_ranks
from ringfuse.torch import _buckets
from torch_support import (
    DEVICE,
    OneRank,
    assert_same_on_all_ranks,
    assert_trains_like_one_process,
    batch,
    fresh,
    mlp,
    sgd,
    start,
    train,
)

NEEDS_LATE_HOOKS = pytest.mark.skipif(
    torch.__version__ < "2.11",
    reason="older torch may not call a hook that another has added, so a bucket starts later",
)


def wrapped(world, *modules):
    gc.collect()  # Other tests' optimizers.
    return [world.wrap(sgd(module.parameters())) for module in modules]


# Each returns what its optimizers hold, and the model of each pass with who steps after it.
def plain(model):
    return [model], [(model, [0])]


def frozen_parameters(model):
    model[0].requires_grad_(False)
    return plain(model)


def unused_parameters(model):
    return [model], [(model[:3], [0])]


def two_optimizers(model):
    return [model[:2], model[2:]], [(model, [0, 1])]


def optimizers_that_share_parameters(model):
    return [model[:3], model[2:]], [(model, [0, 1])]


def gan(model):
    critic = nn.Sequential(model[4])
    on_real = lambda inputs: critic(nn.functional.pad(inputs, (0, 1)))  # noqa: E731
    return [model[:4], critic], [(on_real, []), (on_real, [1]), (model, [0])]


def wgan(model):
    modules, (real, critic_step, generator_step) = gan(model)
    return modules, [real, critic_step] * 3 + [generator_step]


def passes_with_different_gradients(model):
    return [model], [(model[:3], []), (model, [0])]


def ranks_with_different_gradients(model):
    return [model], [(model[: 3 + 2 * hvd.rank()], [0])]


def ranks_that_finish_different_optimizers_last(model):
    without_first = lambda inputs: model[2:](model[:2](inputs).detach())  # noqa: E731
    return [model[:3], model[4]], [(without_first if hvd.rank() else model, [0, 1])]


def answering_late(allreduce, rank):
    """On rank 1, so that a bucket which it has started ends first."""

    def call(*arguments, **options):
        time.sleep(0.02 * rank)
        return allreduce(*arguments, **options)

    return call


@contextlib.contextmanager
def rank_1_answers_only_afterwards(rank):
    """Rank 0 hangs if it waits for that answer."""

    def answer_late(*arguments, **options):
        hvd.barrier()
        return hvd.allreduce_async_(*arguments, **options)

    with mock.patch("ringfuse.allreduce_async_", answer_late if rank else hvd.allreduce_async_):
        yield
    if rank == 0:
        hvd.barrier()


@pytest.mark.parametrize(
    "loop",
    [
        plain,
        frozen_parameters,
        unused_parameters,
        two_optimizers,
        pytest.param(optimizers_that_share_parameters, marks=NEEDS_LATE_HOOKS),
        gan,
        wgan,
        passes_with_different_gradients,
        ranks_with_different_gradients,
        ranks_that_finish_different_optimizers_last,
    ],
)
@on_ranks("torch_pair")
def test_only_step_waits_for_an_exchange(rank, loop):
    world, model = OneRank(), mlp()
    modules, passes = loop(model)
    optimizers = wrapped(world, *modules)
    for number in range(6):
        repeats = number >= 4
        with small_buckets(), mock.patch("ringfuse.allreduce_", wraps=hvd.allreduce_) as blocking:
            model.zero_grad()
            for forward, stepping in passes:
                with rank_1_answers_only_afterwards(rank) if repeats else contextlib.nullcontext():
                    world.loss(forward, number).backward()
                assert_same_on_all_ranks(p.grad for p in model.parameters() if p.grad is not None)
                for index in stepping:
                    optimizers[index].step()
        assert not repeats or blocking.call_count == sum(len(each) for _, each in passes)


@pytest.mark.parametrize("depths", [(5,), (1, 5), (3, 3, 5), (1, 3, 5, 3)])
@on_ranks("torch_pair")
def test_steps_that_take_turns_and_clip_send_their_gradients_only_once(rank, depths):
    def loop(world):
        model, optimizer = fresh(world)
        for step in range(5 * len(depths)):
            forward = model[: depths[step % len(depths)]]
            optimizer.zero_grad()
            with (
                mock.patch("ringfuse.allreduce_", wraps=hvd.allreduce_) as blocking,
                mock.patch.object(
                    _buckets, "start_in_place", wraps=_buckets.start_in_place
                ) as sent,
            ):
                world.loss(forward, step).backward()
                transfers = [call.args for call in sent.call_args_list]
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
            if isinstance(world, OneRank) and step >= 4 * len(depths):
                assert DEVICE == "cuda" or sent.call_count == len(transfers)
                assert all(".bucket." in name for _, _, name in transfers)
                elements = sum(each.numel() for _, tensors, _ in transfers for each in tensors)
                assert elements == sum(each.numel() for each in forward.parameters())
                assert blocking.call_count == (1 if DEVICE == "cuda" else 2)
        return model

    assert_trains_like_one_process(loop)


@on_ranks("torch_pair")
def test_an_optimizer_keeps_its_buckets_for_what_it_does_not_share(rank):
    model = nn.ModuleList([mlp(0), mlp(1)])
    whole, part = wrapped(world := OneRank(), model, model[1])
    for step in range(8):
        with mock.patch("ringfuse.allreduce_", wraps=hvd.allreduce_) as blocking:
            for reached, optimizers in (model[1], [part]), (model[0], [whole, part]):
                for optimizer in optimizers:
                    optimizer.zero_grad(set_to_none=False)
                world.loss(reached, step).backward()
                for optimizer in optimizers:
                    optimizer.step()
    assert blocking.call_count == 3
    assert_same_on_all_ranks(model.parameters())


@on_ranks("torch_pair")
def test_a_gradient_that_only_a_rank_that_has_joined_used_to_have_stays_none(rank):
    model, optimizer = fresh(world := OneRank())
    with mock.patch("ringfuse.allreduce_async_", answering_late(hvd.allreduce_async_, 1)):
        for step in range(8 - 3 * rank):
            optimizer.zero_grad()
            world.loss(model[: 3 + 2 * rank], step).backward()
            assert (model[4].weight.grad is None) == (step >= 5)
            optimizer.step()
    hvd.join()


@on_ranks("torch_pair")
def test_a_gradient_that_one_rank_has_anew_is_reduced_when_backward_returns(rank):
    def loop(world):
        model, optimizer = fresh(world)
        for step in range(10):
            optimizer.zero_grad()
            depths = 3, 5 if step in (4, 9) else 3
            world.total(lambda r: model[: depths[r]](batch(r, step)).sum()).backward()  # noqa: B023
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
        return model

    with mock.patch("ringfuse.allreduce_async_", answering_late(hvd.allreduce_async_, rank)):
        assert_trains_like_one_process(loop)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("seed", range(3))
@on_ranks("torch_pair")
def test_a_rank_may_reorder_join_or_skip_its_passes_at_any_step(rank, seed, op):
    usual = [[[0], [1]], [[0, 1]], [[1], [0]]][seed]
    unusual = [[0], [1]], [[1], [0]], [[0, 1]], [[0]], [[1]], []

    def loop(world):
        models, choices = nn.ModuleList([mlp(0), mlp(1)]), random.Random(seed)
        optimizers = wrapped(world, *models)
        for step in range(30):
            passes = [usual, usual]
            if step % 5 == 4:
                passes[choices.randrange(2)] = unusual[step // 5]
            models.zero_grad()
            for each in world.ranks:
                for reached in passes[each]:
                    losses = (models[index](batch(each, step)).tanh().mean() for index in reached)
                    (sum(losses) / world.divisor).backward()
            for optimizer in optimizers:
                optimizer.step()
        return models

    assert_trains_like_one_process(loop, op)


@on_ranks("torch_pair")
def test_a_bucket_that_a_failed_pass_left_in_flight_closes_no_other(rank):
    def fail(_):
        raise ArithmeticError

    model = mlp()
    first, last = wrapped(OneRank(), model[:4], model[4])
    for step in range(6):
        is_usual = step < 5
        if is_usual or rank == 0:
            model[4](batch(rank, step, 3, 5)).sum().backward()
        with mock.patch("ringfuse.allreduce_", answering_late(hvd.allreduce_, rank)):
            last.step()
        model.zero_grad()
        if step < 4:
            model(batch(rank, step)).sum().backward()
        elif step == 4 and rank == 1:
            hidden = model[:4](batch(rank, step))
            hidden.grad_fn.next_functions[0][0].register_prehook(fail)
            with pytest.raises(ArithmeticError):
                model[4](hidden).sum().backward()
        first.step()
        model.zero_grad()
    assert_same_on_all_ranks(model.parameters())


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("instead", ["no pass", "a short pass", "set by hand"])
@on_ranks("torch_pair")
def test_a_parameter_of_two_optimizers_is_counted_once(rank, instead, order, op):
    def loop(world):
        model = mlp()
        optimizers = wrapped(world, model[:3], model[2:])
        for step in range(6):
            model.zero_grad()
            forwards = [model, model]
            if step in (0, 4) and instead != "set by hand":
                forwards[1] = model[:1] if instead == "a short pass" else None
            losses = [f(batch(r, step)).tanh().mean() for r in world.ranks if (f := forwards[r])]
            if instead == "set by hand":
                gradients = torch.autograd.grad(sum(losses) / world.divisor, model.parameters())
                for parameter, gradient in zip(model.parameters(), gradients):
                    parameter.grad = gradient
            elif losses:
                (sum(losses) / world.divisor).backward()
            for index in order:
                optimizers[index].step()
        return model

    assert_trains_like_one_process(loop, op)


@pytest.mark.parametrize("new", ["added by one rank", "set through data"])
@on_ranks("torch_pair")
def test_a_sum_that_outlives_its_step_is_told_from_a_new_gradient(rank, new):
    def loop(world):
        model, optimizer = fresh(world)
        train(world, model, optimizer)
        if new == "set through data":
            for parameter in model.parameters():
                parameter.grad.data.fill_(len(world.ranks))
        elif 0 in world.ranks:
            model(batch(0, 9)).sum().backward()
        optimizer.step()
        return model

    assert_trains_like_one_process(loop, hvd.Sum)


@on_ranks("torch_pair")
def test_a_rank_may_skip_backward_and_wrap_another_optimizer(rank):
    def loop(world):
        def backward_on_rank_0(module):
            if 0 in world.ranks:
                (module(batch(0, 9)).sum() / world.divisor).backward()

        model, other = mlp(), mlp(1)
        [optimizer] = wrapped(world, model)
        train(world, model, optimizer)
        optimizer.zero_grad()
        backward_on_rank_0(model)
        second = world.wrap(torch.optim.SGD(other.parameters(), 0.1))
        backward_on_rank_0(other)
        second.step()
        optimizer.step()
        return nn.ModuleList([model, other])

    assert_trains_like_one_process(loop)


@on_ranks("torch_pair")
def test_one_rank_may_reorder_its_groups(rank):
    def loop(world):
        model = mlp()
        optimizer = sgd([{"params": model[index].parameters()} for index in (0, 2, 4)])
        if isinstance(world, OneRank):
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        train(world, model, optimizer)
        if rank == 1:
            optimizer.param_groups.reverse()
        train(world, model, optimizer)
        return model

    assert_trains_like_one_process(loop)


@pytest.mark.full
def test_a_parameter_that_one_rank_adds_is_an_error_on_both():
    def case(rank):
        model, optimizer = fresh(world := OneRank())
        train(world, model, optimizer)
        if rank == 1:
            optimizer.add_param_group({"params": mlp(1).parameters()})
        with pytest.raises(rf.MismatchError, match="parameters"):
            train(world, model, optimizer)
        hvd.shutdown()

    with Job("aa", init=False) as job:
        job.run(start)
        job.run(case)
