"""The collectives of `torch.distributed`, against one process that has every rank's tensors."""

import functools
import gc
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.testing import assert_close

import ringfuse
from torch_support import DEVICE, draw

FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def of(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that every dtype reduces them exactly."""
    values = (2 * draw(*(shape or (2, 3)), seed=rank)).round().clamp(-4, 4)
    return values > 0 if dtype is torch.bool else values.to(dtype)


def everyones(*shape, **options):
    return [of(rank, *shape, **options) for rank in range(dist.get_world_size())]


def blanks(tensors):
    return [torch.zeros_like(tensor) for tensor in tensors]


def blocking(collective, *arguments, **options):
    assert collective(*arguments, **options) is None


def waited(collective, *arguments, **options):
    work = collective(*arguments, **options, async_op=True)
    assert work.wait()
    assert work.wait()


def polled(collective, *arguments, **options):
    work = collective(*arguments, **options, async_op=True)
    while not work.is_completed():
        pass


def through_future(collective, *arguments, **options):
    collective(*arguments, **options, async_op=True).get_future().wait()


every_way = pytest.mark.parametrize("call", [blocking, waited, polled, through_future])


def reductions():
    """An op, a dtype, and what reduces a list of tensors that way."""
    for name, fold in FOLDS.items():
        floats = () if name.startswith("B") else (torch.float64, torch.float16, torch.bfloat16)
        for dtype in (torch.bool, torch.int8, torch.int64, *floats):
            yield getattr(ReduceOp, name), dtype, functools.partial(functools.reduce, fold)
    yield ReduceOp.AVG, torch.float32, lambda tensors: sum(tensors) / len(tensors)
    yield dist._make_nccl_premul_sum(0.5), torch.float32, lambda tensors: sum(tensors) / 2


@every_way
def test_every_reduction(distributed_job, call):
    def case(rank):
        size = dist.get_world_size()
        for op, dtype, oracle in reductions():
            given = everyones(2 * size, 3, dtype=dtype)
            mine, expected = given[rank], oracle(given)
            call(dist.all_reduce, got := mine.clone(), op)
            assert_close(got, expected)
            call(dist.reduce, got := mine.clone(), 1, op)
            assert_close(got, expected if rank == 1 else mine)
            call(dist.reduce_scatter_tensor, got := torch.zeros_like(mine[:2]), mine, op)
            assert_close(got, expected.chunk(size)[rank])
            call(dist.reduce_scatter, got := torch.zeros_like(got), list(mine.chunk(size)), op)
            assert_close(got, expected.chunk(size)[rank])
            assert_close(mine, of(rank, 2 * size, 3, dtype=dtype))

    distributed_job.run(case)


@every_way
def test_tensors_are_moved(distributed_job, call):
    def case(rank):
        size = dist.get_world_size()
        for dtype in torch.float32, torch.bool, torch.bfloat16, torch.uint8, torch.int64:
            given = everyones(2 * size, 3, dtype=dtype)
            mine, last = given[rank], size - 1
            call(dist.broadcast, got := mine.clone(), last)
            assert_close(got, given[last])
            call(dist.all_gather, got := blanks(given), mine)
            assert_close(got, given)
            for whole in torch.cat(given), torch.stack(given):
                call(dist.all_gather_into_tensor, got := torch.zeros_like(whole), mine)
                assert_close(got, whole)
            call(dist.gather, mine, got := blanks(given) if rank == last else None, last)
            assert_close(got, given if rank == last else None)
            call(dist.scatter, got := torch.zeros_like(mine), given if rank == 1 else None, 1)
            assert_close(got, mine)
            call(dist.all_to_all_single, got := torch.zeros_like(mine), mine)
            assert_close(got, torch.cat([theirs.chunk(size)[rank] for theirs in given]))
        call(dist.barrier)
        if hasattr(dist, "gather_single"):
            call(dist.gather_single, mine, got := torch.zeros_like(whole), 1)
            assert_close(got, whole * (rank == 1))

    distributed_job.run(case)


def test_uneven_empty_strided_and_special_tensors(distributed_job):
    def case(rank):
        peers = range(dist.get_world_size())
        uneven = [of(peer, peer, 2) for peer in peers]
        dist.all_gather(got := blanks(uneven), uneven[rank])
        assert_close(got, uneven)

        sent = [of(10 * rank + to, 2 * rank + to, 2) for to in peers]
        due = [of(10 * by + rank, 2 * by + rank, 2) for by in peers]
        dist.all_to_all(got := blanks(due), sent)
        assert_close(got, due)
        rows = [[len(part) for part in parts] for parts in (due, sent)]
        dist.all_to_all_single(got := torch.cat(blanks(due)), torch.cat(sent), *rows)
        assert_close(got, torch.cat(due))

        turned = [tensor.t() for tensor in everyones()]
        dist.all_gather(got := blanks(turned), turned[rank])
        assert_close(got, turned)
        dist.all_gather(got := blanks([t.sum() for t in turned]), turned[rank].sum())
        assert_close(got, [tensor.sum() for tensor in turned])
        for convert in torch.t, torch.nn.Parameter, torch.sum, torch.Tensor.cfloat:
            dist.all_reduce(got := convert(of(rank)))
            assert_close(got, convert(sum(everyones())))
        dist.all_reduce(got := of(rank).to_sparse())
        assert_close(got.to_dense(), sum(everyones()))
        with torch.inference_mode():
            through_future(dist.all_gather, got := blanks(turned), turned[rank])
        assert_close(got, turned)

    distributed_job.run(case)


def test_an_output_may_be_strided_or_share_memory_with_the_input(distributed_job):
    def case(rank):
        size = dist.get_world_size()
        given = everyones(size, 2)
        for part in rank, size - 1 - rank:
            whole = torch.cat(blanks(given))
            dist.all_gather_into_tensor(whole, whole.chunk(size)[part].copy_(given[rank]))
            assert_close(whole, torch.cat(given))
        dist.all_gather_into_tensor(turned := whole.new_zeros(2, size * size).t(), given[rank])
        assert_close(turned, torch.cat(given))
        dist.all_gather_into_tensor(whole, whole.view(-1)[::size].copy_(given[rank].view(-1)))
        assert_close(whole, torch.cat(given))
        dist.all_to_all_single(whole.as_strided([0], [0]), whole.as_strided([0], [0]))
        mine = given[rank].clone()
        dist.reduce_scatter_tensor(share := mine[rank], mine)
        assert_close(share, sum(given)[rank])
        dist.all_to_all_single(mine.copy_(given[rank]), mine)
        assert_close(mine, torch.stack([theirs[rank] for theirs in given]))

    distributed_job.run(case)


def test_objects(distributed_job):
    def case(rank):
        objects = [{"rank": "x" * peer} for peer in range(dist.get_world_size())]
        dist.all_gather_object(got := [None] * len(objects), objects[rank])
        assert got == objects
        dist.broadcast_object_list(got := [objects[rank], rank], 1)
        assert got == [objects[1], 1]
        dist.gather_object(objects[rank], got := [None] * len(objects) if rank == 1 else None, 1)
        assert got == (objects if rank == 1 else None)
        dist.scatter_object_list(got := [None], objects if rank == 1 else None, 1)
        assert got == [objects[rank]]

    distributed_job.run(case)


def test_coalesced_forms(distributed_job):
    def case(rank):
        size = dist.get_world_size()
        given = [everyones(size, 2), everyones(2 * size)]
        mine, sums = [each[rank] for each in given], list(map(sum, given))
        future = dist.all_reduce_coalesced(got := [t.clone() for t in mine], async_op=True)
        assert_close([future.wait(), got], [sums, sums])
        dist.all_gather_coalesced(got := [blanks(mine) for _ in range(size)], mine)
        assert_close(got, list(zip(*given)))
        for device in None, torch.device(DEVICE):
            for collective, expected in (
                (dist.all_gather_into_tensor, [torch.cat(each) for each in given]),
                (dist.reduce_scatter_tensor, [total.chunk(size)[rank] for total in sums]),
            ):
                got = blanks(expected)
                with _coalescing_manager(device=device):
                    for output, tensor in zip(got, mine):
                        collective(output, tensor)
                assert_close(got, expected)

    distributed_job.run(case)


def test_futures_chain_and_their_callbacks_may_wait_for_more(distributed_job):
    def case(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        if rank == 1:
            dist.barrier()  # So that the others' futures are not complete when `then` is called.
        chained = dist.all_reduce(of(rank), async_op=True).get_future().then(again)
        if rank != 1:
            assert not chained.done()
            dist.barrier()
        assert_close(chained.wait(), dist.get_world_size() * sum(everyones()))

    distributed_job.run(case)


def test_a_wait_may_time_out_and_be_repeated(torchrun_pair):
    def case(rank):
        if rank == 1:
            dist.barrier()
        work = dist.all_reduce(got := of(rank), async_op=True)
        if rank == 0:
            assert not work.is_completed()
            with pytest.raises(ringfuse.RingfuseError, match="still running"):
                work.wait(timedelta(milliseconds=20))
            dist.barrier()
        work.wait(timedelta(seconds=100))
        assert_close([got, *work.result()], [sum(everyones())] * 2)

    torchrun_pair.run(case)


def test_works_that_nobody_waits_for_do_not_pile_up(torchrun_pair):
    def case(rank):
        first = weakref.ref(dist.all_reduce(tensor := of(rank), async_op=True) and tensor)
        del tensor
        for _ in range(1100):
            last = dist.all_reduce(of(rank), async_op=True)
        last.get_future().wait()
        gc.collect()
        assert first() is None

    torchrun_pair.run(case)


def test_errors_say_what_is_wrong_and_the_group_goes_on(torchrun_pair):
    def case(rank):
        x, uneven = of(rank), of(rank, 1 + 2 * rank)
        twice = uneven.repeat(2)
        for error, message, collective, *arguments in (
            (ringfuse.MismatchError, "tensor shapes", dist.all_reduce, of(rank, rank + 1)),
            (ValueError, "BOR needs integers", dist.all_reduce, x, ReduceOp.BOR),
            (ValueError, "invalid root rank 2", dist.broadcast, x, 2),
            (ValueError, "1 tensors for 2 ranks", dist.all_gather, [x], x),
            (ValueError, r"and not float32\[12\]", dist.all_gather_into_tensor, x.clone(), x),
            (ValueError, r"sent \[1, 3\]", dist.all_gather, [of(0, 2), of(0, 2)], uneven),
            (ringfuse.MismatchError, "shapes", dist.all_gather_into_tensor, twice, uneven),
            (ValueError, "must be 2 times", dist.reduce_scatter_tensor, x.clone(), x),
            (ValueError, "3 rows do not split", dist.all_to_all_single, of(0, 3), of(0, 3)),
            (ValueError, "the ranks sent", dist.all_to_all_single, x.clone(), x, [2, 0]),
        ):
            with pytest.raises(error, match=message):
                collective(*arguments)
        with pytest.raises(RuntimeError, match="tensor shapes"):
            through_future(dist.all_reduce, of(rank, rank + 1))
        dist.all_reduce(x)
        assert_close(x, sum(everyones()))

    torchrun_pair.run(case)
