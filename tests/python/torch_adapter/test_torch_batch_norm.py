"""SyncBatchNorm, against torch's batch normalization of the joined batch."""

import copy

import horovod.torch as hvd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torch_support import DEVICE, assert_trains_like_one_process, batch, seeded

PLAIN = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def compare(rank, rows, rest, dtype=torch.float64, offset=0, tolerance=1e-9, **options):
    ours = seeded(hvd.SyncBatchNorm(3, **options), dtype=dtype)
    theirs = seeded(PLAIN[2 + len(rest)](3, **options), dtype=dtype).double()
    rows = rows[: hvd.size()]
    close = {"rtol": tolerance, "atol": tolerance, "check_dtype": False}
    for step in range(3):
        ours.train(step < 2), theirs.train(step < 2)
        if step == 2 and not ours.track_running_stats:
            break
        whole, weights = (batch(k, step, sum(rows), 3, *rest, dtype=dtype) for k in (0, 1))
        whole += offset
        if len(rest) == 2:
            whole = whole.contiguous(memory_format=torch.channels_last)
        mine = whole.split(rows)[rank].clone().requires_grad_()
        whole = whole.double().requires_grad_()
        output, expected = ours(mine), theirs(whole)
        assert output.dtype == dtype
        assert output.stride()[1:] == mine.stride()[1:] or not rows[rank]
        (output * weights.split(rows)[rank]).sum().backward()
        (expected * weights).sum().backward()
        assert_close(output, expected.split(rows)[rank], **close)
        assert_close(mine.grad, whole.grad.split(rows)[rank], **close)
        assert_close(ours.state_dict(), theirs.state_dict(), **close)
    for got, wanted in zip(ours.parameters(), theirs.parameters()):
        assert_close(hvd.allreduce(got.grad.double(), op=hvd.Sum), wanted.grad, **close)


@pytest.mark.parametrize("rows", [[2, 2, 2], [1, 4, 1], [3, 0, 2]], ids=str)
def test_it_normalizes_the_joined_batch(torch_job, rows):
    def case(rank):
        for rest in [], [4], [2, 3], [2, 1, 2]:
            compare(rank, rows, rest)
        compare(rank, rows, [4], momentum=None)
        compare(rank, rows, [4], affine=False, eps=0.1)
        compare(rank, rows, [4], track_running_stats=False)

    torch_job.run(case)


def test_narrow_types_and_values_far_from_zero(torch_job):
    def case(rank):
        compare(rank, [2, 3, 4], [4], torch.bfloat16, tolerance=0.08)
        compare(rank, [2, 3, 4], [4], torch.float32, offset=1000, tolerance=0.003)
        compare(rank, [2, 3, 4], [4], offset=1e8, tolerance=1e-5)
        layer, mine = hvd.SyncBatchNorm(3).to(DEVICE), batch(rank, 0, 4, 3, dtype=torch.float16)
        output = layer(mine.mul(300).requires_grad_())  # Its squares overflow float16.
        output.sum().backward()
        assert output.dtype == torch.float16
        assert_close(output.float(), layer(mine.float()), rtol=0.01, atol=0.01)

    torch_job.run(case)


def network():
    block = nn.Sequential(nn.BatchNorm1d(5, momentum=0.3), nn.Tanh())
    return seeded(nn.Sequential(nn.Linear(4, 5), block, nn.Linear(5, 5), block, nn.Linear(5, 2)))


def test_a_converted_model_trains_as_one_process_does(torch_job):
    def loop(world):
        model = network()
        optimizer = world.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        if len(world.ranks) == 1:
            assert hvd.SyncBatchNorm.convert_sync_batchnorm(model) is model
        for step in range(4):
            optimizer.zero_grad()
            model(torch.cat([batch(rank, step) for rank in world.ranks])).square().mean().backward()
            optimizer.step()
        return model

    torch_job.run(lambda rank: assert_trains_like_one_process(loop))


def test_ranks_that_joined_are_left_out(torch_pair):
    def case(rank):
        if rank == 1:
            plain, x = network(), batch(rank, 0)
            converted = hvd.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
            for model in plain, converted:
                model(x).square().sum().backward()
            assert_close(converted[0].weight.grad, plain[0].weight.grad)
        hvd.join()

    torch_pair.run(case)


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


def test_the_converter_keeps_what_it_finds():
    convert = hvd.SyncBatchNorm.convert_sync_batchnorm
    for old in nn.BatchNorm2d(3, eps=0.1).eval(), nn.SyncBatchNorm(3, affine=False):
        new = convert(old)
        assert type(new) is hvd.SyncBatchNorm
        assert (new.eps, new.training) == (old.eps, old.training)
        assert new.weight is old.weight
        assert new.running_var is old.running_var
        assert convert(new) is new
    with pytest.warns(UserWarning, match="WithActivation has a forward of its own"):
        assert type(convert(WithActivation(3))) is WithActivation
    with pytest.raises(ValueError, match="run the model once"):
        convert(nn.LazyBatchNorm2d())


def test_bad_input_is_named(torch_pair):
    def case(rank):
        with pytest.raises(ValueError, match="at least 2D"):
            hvd.SyncBatchNorm(3)(torch.ones(3))
        with pytest.raises(ValueError, match=r"3 channels \(got 1\)"):
            hvd.SyncBatchNorm(3)(torch.ones(3, 1))

    torch_pair.run(case)
