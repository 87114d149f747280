"""Tensors that are valid, though their memory is not a plain array of the core's dtypes."""

import horovod.torch as hvd
import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from jobs import on_ranks
from torch_support import DEVICE, OneRank, assert_same_on_all_ranks, batch, sgd, train

SIGNS = {
    "conjugated": torch.conj,
    "negated": lambda z: z.conj().imag,
    "both": lambda z: torch._neg_view(z.conj()),
}


def complex_of(rank):
    return torch.tensor([1 + 2j, 3 - 4j]) * (rank + 1)


@pytest.mark.parametrize("sign", SIGNS)
@on_ranks("torch_pair")
def test_a_lazy_sign_counts_even_if_only_one_rank_has_it(rank, sign):
    def values(of_rank):
        return SIGNS[sign](complex_of(of_rank)).resolve_conj().resolve_neg()

    for with_sign in {0, 1}, {0}:

        def make(with_sign=with_sign):
            return SIGNS[sign](complex_of(rank)) if rank in with_sign else values(rank)

        total = values(0) + values(1)
        assert_close(hvd.allreduce(make(), op=hvd.Sum), total)
        assert_close(hvd.allgather(make()), torch.cat([values(0), values(1)]))
        assert_close(hvd.reducescatter(make(), op=hvd.Sum), total[rank : rank + 1])
        assert_close(hvd.allreduce_(make(), op=hvd.Sum), total)
        assert_close(hvd.synchronize(hvd.allreduce_async_(make(), op=hvd.Sum)), total)
        assert_close(hvd.grouped_allreduce_([make()], op=hvd.Sum)[0], total)
        for root in 0, 1:
            assert_close(hvd.broadcast_(make(), root), values(root))


@on_ranks("torch_pair")
def test_the_views_and_zeros_that_autograd_makes_work(rank):
    def loss(part):
        return (torch.complex(torch.ones(2), part).conj() * complex_of(0)).real.sum()

    leaf, alone = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    loss(hvd.allreduce(leaf)).backward()
    loss(alone).backward()
    assert_close(leaf.grad, alone.grad)
    zeros = torch._efficientzerotensor(2) if rank == 0 else torch.ones(2)
    assert hvd.allreduce(zeros).tolist() == [0.5, 0.5]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@on_ranks("torch_pair")
def test_any_dtype_can_be_moved_and_only_moved(rank):
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2, torch.complex32:

        def rows(of_rank, dtype=dtype):
            return (torch.arange(8.0) + of_rank).to(dtype).view(2, 4)[:, ::2]

        def same(got, *expected, dtype=dtype):
            assert got.dtype == dtype
            assert got.to(torch.complex64).tolist() == [
                row for each in expected for row in each.to(torch.complex64).tolist()
            ]

        same(hvd.broadcast(rows(rank), 1), rows(1))
        same(hvd.broadcast_(rows(rank), 1), rows(1))
        same(hvd.allgather(rows(rank)), rows(0), rows(1))
        same(hvd.alltoall(rows(rank)), rows(0)[rank : rank + 1], rows(1)[rank : rank + 1])
        with pytest.raises(ValueError, match="unsupported dtype"):
            hvd.allreduce(rows(rank))
    mixed = torch.ones(2).to([torch.float8_e4m3fn, torch.float8_e5m2][rank])
    with pytest.raises(hvd.MismatchError, match="rank 0 has float8_e4m3fn; rank 1 has float8_e5m2"):
        hvd.broadcast(mixed, 0)
    either = [np.ones(2, ml_dtypes.float8_e5m2), torch.zeros(2).to(torch.float8_e5m2)][rank]
    assert [float(each) for each in hvd.broadcast(either, 0)] == [1, 1]


@on_ranks("torch_pair")
def test_so_can_any_of_numpys_but_objects(rank):
    dtypes = ml_dtypes.float8_e5m2, ml_dtypes.int4, ">f4", "M8[s]", "U3", "g", "i2,f8"
    for dtype in dtypes:
        both = np.arange(8).reshape(2, 2, 2).astype(dtype)
        np.testing.assert_array_equal(
            hvd.allgather(both[rank].T), both.swapaxes(1, 2).reshape(4, 2), strict=True
        )
        np.testing.assert_array_equal(hvd.broadcast(both[rank, 0, 0], 1), both[1, 0, 0])
        np.testing.assert_array_equal(hvd.broadcast_(both[rank].copy().T, 1), both[1].T)


def lazy_model():
    layers = nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(2)
    return nn.Sequential(*layers).to(DEVICE, torch.float64)


@pytest.mark.parametrize("has_run", [set(), {1}])
@on_ranks("torch_pair")
def test_a_lazy_model_is_wrapped_and_broadcast_before_it_has_shapes(rank, has_run):
    torch.manual_seed(1)
    root = lazy_model()
    root(batch(1, 0))
    torch.manual_seed(rank)
    model, world = lazy_model(), OneRank()
    if rank in has_run:
        model(batch(1, 0))
    optimizer = world.wrap(sgd(model.parameters()), model)
    hvd.broadcast_parameters(model.state_dict(), 1)
    hvd.broadcast_optimizer_state(optimizer, 1)
    world.loss(model, 0).backward()
    assert_close(list(model.parameters()), list(root.parameters()))
    assert_same_on_all_ranks([parameter.grad for parameter in model.parameters()])
    assert_same_on_all_ranks(train(world, model, optimizer).parameters())


@on_ranks("torch_pair")
def test_a_root_with_no_shapes_has_nothing_to_send(rank):
    model = lazy_model()
    if rank == 0:
        model(batch(0, 0))
    with pytest.raises(ValueError, match="no shape yet on the root"):
        hvd.broadcast_parameters(model.state_dict(), 1)
