"""What `DistributedOptimizer` has beyond a plain optimizer."""

import copy
import functools
import gc
import warnings
import weakref
from unittest import mock

import horovod.torch as hvd
import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from adapter_support import process_set_of, small_buckets
from ringfuse._comm.operations import grouped_allreduce
from ringfuse.torch import _buckets
from torch_support import (
    DEVICE,
    STEPS,
    OneProcess,
    OneRank,
    assert_same_on_all_ranks,
    assert_trains_like_one_process,
    batch,
    fresh,
    mlp,
    seeded,
    sgd,
    train,
)


def test_the_wrapper_is_an_optimizer_of_the_same_kind(torch_pair):
    def case(rank):
        model, steps = mlp(), []
        plain = optim.AdamW(model.parameters())
        plain.register_step_post_hook(lambda *_: steps.append(1))
        optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())
        assert isinstance(optimizer, optim.AdamW)
        assert type(optimizer).__name__ == "AdamW"
        assert "horovod" in str(type(optimizer))
        assert optimizer.param_groups[0] is plain.param_groups[0]
        assert optimizer.defaults == plain.defaults
        assert optimizer._parameter_names[model[2].bias] == "2.bias"
        optimizer.load_state_dict(optimizer.state_dict())
        train(OneRank(), model, optimizer)
        assert len(steps) == len(STEPS)
        unnamed = hvd.DistributedOptimizer(sgd(model.parameters()))
        assert unnamed._parameter_names[model[2].bias] == "allreduce.noname.0.3"
        unnamed.backward_passes_per_step = 3
        assert unnamed.backward_passes_per_step == 3

    torch_pair.run(case)


def test_bad_arguments_are_named(torch_pair):
    def case(rank):
        model = mlp()
        named, weight = list(model.named_parameters()), model[0].weight
        for message, options in [
            ("sequence of tuples", {"named_parameters": model.parameters()}),
            ("unique: 0.weight", {"named_parameters": [*named, named[0]]}),
            (r"lacks 1 .* \[5, 4\]", {"named_parameters": named[1:]}),
            ("must be positive", {"backward_passes_per_step": 0}),
            ("other than Average", {"gradient_predivide_factor": 2, "op": hvd.Sum}),
            ("not 0", {"gradient_predivide_factor": 0}),
            ("op is 9", {"op": 9}),
            ("positive integer", {"groups": -1}),
            ("must be tensors", {"groups": [["0.weight"]]}),
            ("only once", {"groups": [[weight], [weight]]}),
            ("does not exist", {"process_set": hvd.ProcessSet([0])}),
        ]:
            with pytest.raises(ValueError, match=message):
                hvd.DistributedOptimizer(sgd(model.parameters()), **options)
        with pytest.raises(TypeError, match="not Sequential"):
            hvd.DistributedOptimizer(model)
        with pytest.warns(DeprecationWarning, match="num_groups"):
            optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), num_groups=2)
        with pytest.raises(ValueError, match="already"):
            hvd.DistributedOptimizer(optimizer)

    torch_pair.run(case)


def test_buckets_are_reduced_while_backward_runs(torch_pair):
    def case(rank):
        model, optimizer = fresh(OneRank())
        with small_buckets():
            train(OneRank(), model, optimizer)
        reference = copy.deepcopy(model)
        reference.zero_grad()
        OneProcess().loss(reference, 0).backward()
        seen = []

        def look(_):
            hvd.barrier()  # It completes after all that every rank has submitted.
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            seen.extend([model[4].weight.grad.clone(), model[0].weight.grad])

        optimizer.zero_grad()
        hidden = model[0](batch(rank, 0))
        hidden.register_hook(look)
        (model[1:](hidden) - 1).square().mean().backward()
        assert_close(seen, [reference[4].weight.grad, None])

    torch_pair.run(case)


@pytest.mark.parametrize("passes", [1, 3])
def test_a_step_reduces_once_even_with_passes_within_passes(torch_pair, passes):
    def case(rank):
        model, optimizer = fresh(OneRank(), backward_passes_per_step=passes)

        def forward(x):
            x = checkpoint(model[1:3], model[0](x), use_reentrant=True)
            return checkpoint(model[3:], x, use_reentrant=True)

        with mock.patch.object(_buckets, "grouped_allreduce", wraps=grouped_allreduce) as reduce:
            for step in range(2):
                for _ in range(passes):
                    assert reduce.call_count == step
                    OneRank().loss(forward, step).backward()
                assert reduce.call_count == step + 1
                optimizer.step()
        assert reduce.call_count == 2

    torch_pair.run(case)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_synchronize_after_every_pass_as_lightning_does(torch_job, op):
    def loop(world):
        model, optimizer = fresh(world, backward_passes_per_step=2)
        distributed = isinstance(world, OneRank)
        with optimizer.skip_synchronize() if distributed else torch.enable_grad():
            for step in range(6):
                world.loss(model, step).backward()
                if distributed:
                    optimizer.synchronize()
                if step % 2:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.2)
                    optimizer.step(closure=lambda: None)
                    optimizer.zero_grad()
        return model

    torch_job.run(lambda rank: assert_trains_like_one_process(loop, op))


@pytest.mark.filterwarnings("ignore:optimizer.step")
def test_a_sum_counts_once_however_often_it_is_synchronized(torch_job):
    def loop(world):
        model, optimizer = fresh(world)
        for step in STEPS:
            optimizer.zero_grad()
            world.loss(model, step).backward()
            for _ in range(2 if isinstance(world, OneRank) else 0):
                optimizer.synchronize()
            if step % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
        return model

    def case(rank):
        assert_trains_like_one_process(loop, hvd.Sum)
        model, optimizer = fresh(OneRank(hvd.Sum))
        OneRank().loss(model, 0).backward()
        optimizer.synchronize()
        if rank == 1:
            model[0].bias.grad = torch.ones_like(model[0].bias)
        with pytest.raises(ValueError, match="replaced after synchronize"):
            optimizer.synchronize()

    torch_job.run(case)


def test_a_parameters_own_hook_may_edit_its_gradient_and_no_other_one_in_flight(torch_pair):
    def double(parameter):
        parameter.grad.mul_(2)

    def loop(world):
        model, optimizer = fresh(world)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(double)
        return train(world, model, optimizer)

    def case(rank):
        assert_trains_like_one_process(loop)
        with small_buckets():
            model, optimizer = fresh(OneRank())
            train(OneRank(), model, optimizer)
        model[0].weight.register_hook(lambda _: double(model[4].weight))
        with pytest.raises(ValueError, match=r"4\.weight was changed while it was being reduced"):
            train(OneRank(), model, optimizer)

    torch_pair.run(case)


def test_a_schedule_that_fell_behind_in_a_join_is_an_error(torch_pair):
    def case(rank):
        model, optimizer = fresh(OneRank())
        schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

        def epoch(steps):
            for step in range(steps):
                train(OneRank(), model, optimizer, [step])
                schedule.step()

        epoch(1 + 2 * rank)
        hvd.join()
        assert_same_on_all_ranks(model.parameters())
        with pytest.raises(ValueError, match="give every rank the scheduler's state_dict"):
            epoch(2)

    torch_pair.run(case)


def test_step_warns_once_after_synchronize_and_the_passes_can_change(torch_pair):
    def case(rank):
        model, optimizer = fresh(OneRank())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            OneRank().loss(model, 0).backward()
            optimizer.synchronize()
            optimizer.step()
            train(OneRank(), model, optimizer)
        [warning] = caught
        assert "optimizer.step() called without optimizer.skip_synchronize()" in str(
            warning.message
        )
        optimizer.set_backward_passes_per_step(2)
        assert optimizer.backward_passes_per_step == 2
        optimizer.zero_grad()
        for expected in [rank, 1]:
            (model[0].bias.sum() * rank).backward()
            assert model[0].bias.grad.tolist() == [expected] * 5

    torch_pair.run(case)


class Doubling:
    @staticmethod
    def compress(tensor):
        return (tensor * 2).float(), tensor.dtype

    @staticmethod
    def decompress(tensor, dtype):
        return tensor.to(dtype) / 2


@pytest.mark.parametrize(
    ("compression", "narrow"),
    [("fp16", torch.float16), ("bf16", torch.bfloat16), (Doubling, torch.float32)],
)
def test_compressed_gradients_are_near_and_fit_the_narrow_type(torch_job, compression, narrow):
    def loop(world):
        chosen = getattr(hvd.Compression, str(compression), compression)
        model = train(world, *fresh(world, compression=chosen))
        gradient = model[0].weight.grad
        if DEVICE == "cpu" or hvd.size() == 2:  # A GPU finishes an average in the wide type.
            assert torch.equal(gradient, gradient.to(narrow).double()) == isinstance(world, OneRank)
        return model

    tolerance = 2 * torch.finfo(narrow).eps
    torch_job.run(lambda rank: assert_trains_like_one_process(loop, tolerance=tolerance))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("channels_last_on", [{0, 1, 2}, {1}])
def test_channels_last_and_bfloat16_train(torch_job, dtype, tolerance, channels_last_on):
    def loop(world):
        model = seeded(nn.Sequential(nn.Conv2d(3, 3, 3), nn.Tanh(), nn.Conv2d(3, 2, 2)), 0, dtype)
        if hvd.rank() in channels_last_on:
            model.to(memory_format=torch.channels_last)
        optimizer = world.wrap(optim.SGD(model.parameters(), lr=0.1), model)
        for step in range(3):
            optimizer.zero_grad()
            images = functools.partial(batch, dtype=dtype)
            world.total(lambda r, s=step, x=images: model(x(r, s, 2, 3, 5, 5)).mean()).backward()
            optimizer.step()
            assert model[0].weight.grad.stride() == model[0].weight.stride()
        return model

    torch_job.run(lambda rank: assert_trains_like_one_process(loop, tolerance=tolerance))


def test_a_process_set_trains_together_and_others_alone(torch_trio):
    def case(rank):
        alone = OneProcess()
        alone.ranks, alone.divisor = ([1], 1) if rank == 1 else ([0, 2], 2)
        with process_set_of([0, 2]) as members:
            model, optimizer = fresh(OneRank(), process_set=members)
            train(OneRank(), model, optimizer)
            model = train(OneRank(), *copy.deepcopy((model, optimizer)))
        with pytest.raises(ValueError, match="does not exist"):
            optimizer.step()
        expected = train(alone, *fresh(alone), [*STEPS, *STEPS])
        assert_close(list(model.parameters()), list(expected.parameters()))

    torch_trio.run(case)


def test_adasum_combines_the_steps_of_the_ranks(torch_pair):
    def adasum(a, b):
        if DEVICE == "cuda":  # On one host.
            return (a + b) / 2
        dot = (a * b).sum()
        return (1 - dot / (2 * a.square().sum())) * a + (1 - dot / (2 * b.square().sum())) * b

    def case(rank):
        world = OneRank(hvd.Adasum)
        model, optimizer = fresh(world, optim.Adam)
        replicas = [fresh(OneProcess(), optim.Adam) for _ in range(2)]
        for step in STEPS:
            starts = [p.detach().clone() for p in model.parameters()]
            train(world, model, optimizer, [step])
            optimizer.synchronize()
            for other, (replica, plain) in enumerate(replicas):
                alone = OneRank()
                alone.ranks = [other]
                train(alone, replica, plain, [step])
            for start, a, b in zip(starts, *(replica.parameters() for replica, _ in replicas)):
                a.data = start + adasum(a.data - start, b.data - start)
                b.data = a.data.clone()
        assert_close(list(model.parameters()), list(replicas[0][0].parameters()))
        assert_same_on_all_ranks(model.parameters())
        with pytest.raises(AssertionError, match="Adasum"), optimizer.skip_synchronize():
            pass
        uneven = mlp(outputs=1 + rank)
        with pytest.raises(hvd.MismatchError):
            train(world, uneven, world.wrap(sgd(uneven.parameters())))
        assert_close(uneven.state_dict(), mlp(outputs=1 + rank).state_dict(), rtol=0, atol=0)

    torch_pair.run(case)


def test_adasum_refuses_what_it_cannot_do(torch_trio):
    def case(rank):
        with pytest.raises(NotImplementedError, match="power of 2"):
            OneRank(hvd.Adasum).wrap(sgd(mlp().cpu().parameters()))
        with process_set_of([0, 1]) as members, pytest.raises(NotImplementedError, match="set"):
            fresh(OneRank(hvd.Adasum), process_set=members)

    torch_trio.run(case)


def test_models_that_differ_are_an_error_on_all_ranks(torch_pair):
    def case(rank):
        world = OneRank()
        model = mlp(outputs=2 + rank)
        with pytest.raises(hvd.HorovodInternalError, match="Mismatched ALLREDUCE tensor shapes"):
            train(world, model, world.wrap(sgd(model.parameters()), model))
        model = nn.ModuleDict({f"only on {rank}": mlp()})
        with pytest.raises(hvd.HorovodInternalError, match="different optimizers"):
            train(world, model[f"only on {rank}"], world.wrap(sgd(model.parameters()), model))
        assert_trains_like_one_process(lambda world: train(world, *fresh(world)))

    torch_pair.run(case)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_a_dropped_optimizer_is_freed_at_once_and_reduces_no_more(torch_pair, op):
    def case(rank):
        model, optimizer = fresh(OneRank(op))
        train(OneRank(op), model, optimizer)
        gc.disable()
        try:
            del optimizer
            model.zero_grad()
            if rank == 0:
                model[0].bias.sum().backward()
                assert model[0].bias.grad.tolist() == [1] * 5
        finally:
            gc.enable()
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert weight() is None

    torch_pair.run(case)


@pytest.mark.parametrize("shares_parameters", [True, False])
def test_a_replaced_optimizer_may_be_collected_at_different_times(torch_pair, shares_parameters):
    def loop(world):
        model = mlp()
        for phase in range(2):
            trained = model if shares_parameters else model[-phase]
            model.zero_grad()
            trainer = [world.wrap(sgd(trained.parameters()), trained)]
            trainer.append(trainer)
            for step in STEPS:
                if phase and step == 1 + 2 * hvd.rank():
                    gc.collect()
                train(world, model, trainer[0], [step])
        return model

    def case(rank):
        gc.disable()
        try:
            assert_trains_like_one_process(loop)
        finally:
            gc.enable()

    torch_pair.run(case)


@pytest.mark.full
def test_a_compiled_model_and_step(torch_pair):
    def loop(world):
        model, optimizer = fresh(world, optim.Adam)
        compiled = torch.compile(model, backend="aot_eager")
        step = torch.compile(optimizer.step, backend="eager")
        for number in STEPS:
            optimizer.zero_grad()
            world.loss(compiled, number).backward()
            step()
        return model

    torch_pair.run(lambda rank: assert_trains_like_one_process(loop, tolerance=1e-6))
