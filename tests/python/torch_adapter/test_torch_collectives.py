"""The collectives on tensors, and their gradients, through `horovod.torch`."""

import horovod.torch as hvd
import pytest
import torch
from torch.testing import assert_close

from adapter_support import process_set_of
from oracles import TIES_AND_ZEROS
from test_torch_optimizer import Doubling
from torch_support import DEVICE, batch


def of_all(*shape, step=0, dtype=torch.float64, ranks=None):
    ranks = range(hvd.size()) if ranks is None else ranks
    return torch.stack([batch(rank, step, *shape).mul(4).round().to(dtype) for rank in ranks])


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def test_every_form_gives_the_same_result(torch_job):
    def case(rank):
        size, wait = hvd.size(), hvd.synchronize
        for dtype in torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32:
            everyone = of_all(3, 6, dtype=dtype).transpose(1, 2)  # So none is contiguous.
            x, total = everyone[rank], everyone.sum(0, dtype=dtype)
            rows, add = total.chunk(size)[rank], {"op": hvd.Sum}
            exchanged = torch.cat([theirs.chunk(size)[rank] for theirs in everyone])
            counts = torch.full([size], 6 // size, dtype=torch.int32)
            for got, expected in [
                (hvd.allreduce(x, **add), total),
                (hvd.allreduce(x, op=hvd.Min), everyone.amin(0)),
                (hvd.allreduce_(x.clone(), **add), total),
                (wait(hvd.allreduce_async(x, op=hvd.Max)), everyone.amax(0)),
                (wait(hvd.allreduce_async_(x.clone(), **add)), total),
                (hvd.grouped_allreduce([x], **add), [total]),
                (hvd.grouped_allreduce_([x.clone()], **add), (total,)),
                (wait(hvd.grouped_allreduce_async([x], **add)), (total,)),
                (wait(hvd.grouped_allreduce_async_([x.clone()], **add)), (total,)),
                (hvd.allgather(x), everyone.flatten(0, 1)),
                (wait(hvd.allgather_async(x)), everyone.flatten(0, 1)),
                (hvd.grouped_allgather([x]), (everyone.flatten(0, 1),)),
                (wait(hvd.grouped_allgather_async([x])), (everyone.flatten(0, 1),)),
                (hvd.broadcast(x, 1), everyone[1]),
                (hvd.broadcast_(x.clone(), 1), everyone[1]),
                (wait(hvd.broadcast_async(x, 1)), everyone[1]),
                (wait(hvd.broadcast_async_(x.clone(), 1)), everyone[1]),
                (hvd.alltoall(x), exchanged),
                (hvd.alltoall(x, counts), (exchanged, counts)),
                (wait(hvd.alltoall_async(x)), (exchanged, counts)),
                (hvd.reducescatter(x, **add), rows),
                (wait(hvd.reducescatter_async(x, **add)), rows),
                (hvd.grouped_reducescatter([x], **add), [rows]),
                (list(wait(hvd.grouped_reducescatter_async([x], **add))), [rows]),
            ]:
                assert type(got) is type(expected)
                assert_close(got, expected, rtol=0, atol=0)

    torch_job.run(case)


def test_every_dtype_is_moved(torch_pair):
    def case(rank):
        for dtype in torch.bool, torch.uint8, torch.int8, torch.int16, torch.complex64:
            everyone = of_all(3, 2).relu().to(dtype).transpose(1, 2)
            assert_close(hvd.broadcast(everyone[rank], 1), everyone[1])
            assert_close(hvd.allgather(everyone[rank]), everyone.flatten(0, 1))
            assert_close(hvd.alltoall(everyone[rank]), everyone[:, rank])
        with pytest.raises(ValueError, match="bool"):
            hvd.allreduce(tensor(True), op=hvd.Sum)

    torch_pair.run(case)


def test_averages_neither_overflow_nor_floor(torch_job):
    def case(rank):
        assert hvd.allreduce(tensor(60000, torch.float16)) == 60000
        assert hvd.allreduce(tensor([-3, 0, -2][rank])) == -1

    torch_job.run(case)


def test_in_place_forms_take_parameters_and_keep_layouts(torch_pair):
    def case(rank):
        everyone = of_all(2, 3, 2, 2)
        mine = everyone[rank].contiguous(memory_format=torch.channels_last).requires_grad_()
        assert hvd.allreduce(mine).stride() == mine.stride()
        handle = hvd.allreduce_async_(mine)
        while not hvd.poll(handle):
            pass
        assert hvd.synchronize(handle) is mine
        assert hvd.synchronize(handle) is None
        assert_close(mine, everyone.mean(0))
        with torch.no_grad():
            assert not hvd.allreduce(mine).requires_grad

    torch_pair.run(case)


def check_gradients(ranks, **where):
    """Horovod's rules, which for allgather, broadcast and reducescatter are not the adjoint."""
    size, me = len(ranks), ranks.index(hvd.rank())
    scales = {"prescale_factor": 0.5, "postscale_factor": 3, **where}

    def check(call, rows, output_rows, rule):
        x = of_all(rows, 2)[hvd.rank()].requires_grad_()
        incoming = [batch(rank, 1, output_rows(k), 2) for k, rank in enumerate(ranks)]
        mine = incoming[me].clone().requires_grad_()
        [gradient] = torch.autograd.grad(call(x), x, mine, create_graph=True)
        assert_close(gradient, rule(incoming))
        assert torch.autograd.grad(gradient.sum(), mine)[0].shape == mine.shape

    def mean(incoming):
        return sum(incoming) / size

    check(lambda x: hvd.allreduce(x, name="x", **where), 2, lambda k: 2, mean)
    check(lambda x: hvd.allreduce(x, op=hvd.Sum, **scales), 2, lambda k: 2, lambda g: 1.5 * sum(g))
    check(lambda x: hvd.grouped_allreduce([x.long(), x, x], **where)[1], 2, lambda k: 2, mean)
    lengths = [2, 0, 3][:size]
    for gather in (
        lambda x: hvd.allgather(x, "x", **where),
        lambda x: hvd.grouped_allgather([x[:1], x], **where)[1],
    ):
        check(gather, lengths[me], lambda k: sum(lengths), lambda g: mean(g).split(lengths)[me])
    root = ranks[-1]
    check(
        lambda x: hvd.broadcast(x, root, **where),
        2,
        lambda k: 2,
        lambda g: mean(g) * (hvd.rank() == root),
    )
    check(  # Rank k gets k rows from each rank, and the last row stays at home.
        lambda x: hvd.alltoall(x, range(size), **where)[0],
        sum(range(size)) + 1,
        lambda k: k * size,
        lambda g: torch.cat([*(g[k][k * me :][:k] for k in range(size)), tensor([[0.0, 0.0]])]),
    )
    for op, factor in (hvd.Average, 1.5), (hvd.Sum, 1.5 * size):
        for scatter in (
            lambda x, op=op: hvd.reducescatter(x, op=op, **scales),
            lambda x, op=op: hvd.grouped_reducescatter([x, x], op=op, **scales)[0],
        ):
            check(scatter, size + 1, lambda k: 1 + (k == 0), lambda g, f=factor: f * torch.cat(g))


def test_gradients(torch_job):
    torch_job.run(lambda rank: check_gradients(list(range(hvd.size()))))


def test_gradients_within_a_process_set(torch_trio):
    def case(rank):
        with process_set_of([0, 2]) as members:
            if members.included():
                check_gradients([0, 2], process_set=members)

    torch_trio.run(case)


def test_gradients_pass_through_compression(torch_pair):
    def case(rank):
        for compression in hvd.Compression.fp16, hvd.Compression.bf16, Doubling:
            for reduce, rows in (hvd.allreduce, slice(None)), (hvd.reducescatter, [rank]):
                x = (tensor([1.0, 2.0], torch.float64) + rank + 1e-9).requires_grad_()
                output = reduce(x, compression=compression)
                output.sum().backward()
                assert_close(output, tensor([1.5, 2.5], torch.float64)[rows], rtol=0, atol=0)
                assert_close(x.grad, torch.ones_like(x))

    torch_pair.run(case)


def test_sparse_allreduce(torch_job):
    def case(rank):
        for dtype in torch.float32, torch.int64:
            everyone = of_all(4, 3, 2, dtype=dtype).relu()
            everyone[1] = 0
            for sparse_dim in 1, 3:
                mine = everyone[rank].to_sparse(sparse_dim)
                wait = hvd.sparse_allreduce_async(mine, "sparse", hvd.Sum)
                assert wait().sparse_dim() == sparse_dim
                assert_close(wait().to_dense(), everyone.sum(0))
        everyone = of_all(4, 3).relu()
        average = hvd.sparse_allreduce_async(everyone[rank].to_sparse(), None, hvd.Average)()
        assert_close(average.to_dense(), everyone.mean(0))
        ones = hvd.sparse_allreduce_async(tensor([0, 1, -3]).to_sparse(), None, hvd.Average)()
        assert_close(ones.to_dense(), tensor([0, 1, -3]))
        with pytest.raises(ValueError, match="only Average and Sum"):
            hvd.sparse_allreduce_async(mine, "sparse", hvd.Max)
        with pytest.raises(ValueError, match="must be sparse"):
            hvd.sparse_allreduce_async(everyone, "sparse", hvd.Sum)

    torch_job.run(case)


def test_min_and_max_ignore_ranks_that_joined(torch_trio):
    def case(rank):
        for step in range([2, 3, 5][rank]):
            present = [r + 1.0 for r in range(3) if step < [2, 3, 5][r]]
            assert hvd.allreduce(tensor(rank + 1.0), op=hvd.Min) == min(present)
            assert hvd.allreduce(tensor(-rank - 1.0), op=hvd.Max) == -min(present)
        return hvd.join()

    assert torch_trio.run(case) == [2, 2, 2]


def test_errors_have_horovods_types_and_words(torch_pair):
    def case(rank):
        x, internal = tensor([1.0, 2.0]), hvd.HorovodInternalError
        for kind, phrase, call in [
            (internal, "Mismatched ALLREDUCE tensor shapes", lambda: hvd.allreduce(x[rank:])),
            (internal, "Mismatched data types", lambda: hvd.allreduce([x, x.double()][rank])),
            (internal, "reduction operation", lambda: hvd.allreduce(x, op=rank)),
            (internal, "prescale and/or postscale", lambda: hvd.allreduce(x, prescale_factor=rank)),
            (internal, "root ranks", lambda: hvd.broadcast(x, rank)),
            (internal, "rank-zero tensor", lambda: hvd.allgather(x[0].clone().requires_grad_())),
            (internal, "rank-zero tensor", lambda: hvd.alltoall(x[0])),
            ((RuntimeError, ValueError), None, lambda: hvd.reducescatter(x[0])),
            (ValueError, "splits", lambda: hvd.alltoall(x, [2, 1])),
            (ValueError, "splits", lambda: hvd.alltoall(x[:1])),
            (ValueError, "invalid root rank", lambda: hvd.broadcast(x, 2)),
            (ValueError, "does not exist", lambda: hvd.barrier(hvd.ProcessSet([0]))),
            (ValueError, "not both", lambda: hvd.allreduce(x, average=True, op=hvd.Sum)),
        ]:
            with pytest.raises(kind, match=phrase):
                call()
        handle = hvd.allreduce_async(x, name="twice")
        with pytest.raises(ValueError, match="same name as another tensor"):
            hvd.allreduce_async(x, name="twice")
        hvd.synchronize(handle)
        with pytest.warns(DeprecationWarning, match="average"):
            assert_close(hvd.allreduce(x, average=False), 2 * x)
        if rank == 0:
            with pytest.raises(internal, match="not supported with Join"):
                hvd.allgather(x)
        hvd.join()

    torch_pair.run(case)


@pytest.mark.parametrize(
    ("op", "scales"), [("Min", (1, 1)), ("Max", (1, 1)), ("Max", (-2, 3)), ("Product", (2, 0.5))]
)
def test_min_max_and_product_have_their_first_and_second_derivatives(torch_trio, op, scales):
    options = dict(zip(("prescale_factor", "postscale_factor"), scales), op=getattr(hvd, op))
    in_one_process = {"Min": torch.amin, "Max": torch.amax, "Product": torch.prod}[op]

    def derivatives(loss, x):
        [first] = torch.autograd.grad(loss, x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    def case(rank):
        whole = torch.tensor(TIES_AND_ZEROS, device=DEVICE, requires_grad=True)
        x = whole[rank].detach().requires_grad_()
        weights = torch.arange(1, 19, device=DEVICE).view(3, 6)
        shares = weights * torch.eye(3, device=DEVICE).repeat_interleave(2, 1)
        for call, own, everyones in (
            (hvd.allreduce, weights[rank], weights),
            (
                lambda x, **k: hvd.grouped_allreduce([x], name="named", **k)[0],
                weights[rank],
                weights,
            ),
            (hvd.reducescatter, weights[rank, 2 * rank :][:2], shares),
        ):
            alone = scales[1] * in_one_process(scales[0] * whole, 0)
            expected = derivatives((alone.square() * everyones).sum(), whole)
            got = derivatives((call(x, **options).square() * own).sum(), x)
            assert_close(got, tuple(each[rank] for each in expected))

    torch_trio.run(case)


def test_adasum_has_no_gradient(torch_pair):
    def case(rank):
        output = hvd.allreduce(torch.ones(2, device=DEVICE, requires_grad=True), op=hvd.Adasum)
        with pytest.raises(NotImplementedError, match="no gradient"):
            output.sum().backward()

    torch_pair.run(case)
