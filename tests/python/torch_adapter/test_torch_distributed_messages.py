"""Point-to-point calls of `torch.distributed`, the order of calls, and timeouts."""

import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ringfuse
from jobs import succeed
from torch_support import DEVICE, draw

newest_torch = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="older torch takes no back end of a group from Python"
)


def of(rank, *shape):
    return draw(*(shape or (2, 3)), seed=rank).round()


def test_messages_go_round_a_ring_in_any_layout(distributed_job):
    def case(rank):
        size = dist.get_world_size()
        following, previous = (rank + 1) % size, (rank - 1) % size
        for convert in torch.clone, torch.t, torch.sum, torch.Tensor.cfloat, torch.Tensor.bool:
            for shape in (0, 1), (2, 3), (300, 100):
                sent, wanted = (convert(of(each, *shape)) for each in (rank, previous))
                got = torch.zeros_like(wanted)
                calls = (
                    dist.P2POp(dist.isend, sent, following),
                    dist.P2POp(dist.irecv, got, previous),
                )
                for work in dist.batch_isend_irecv(list(calls)):
                    work.wait()
                assert_close(got, wanted)

    distributed_job.run(case)


def test_tags_any_source_and_a_subgroups_ranks(mpirun_trio):
    def case(rank):
        group, got = dist.new_group([1, 2]), torch.zeros_like(of(0)).view(-1)
        if rank == 2:
            for work in [dist.isend(of(tag), 1, group, tag) for tag in (7, 8)]:
                work.wait()
        if rank == 1:
            late = dist.irecv(first := got.clone(), None, None, 9)  # No barrier waits for it.
            for tag in 8, 7:
                assert dist.recv(got, None, group, tag) == 2
                assert_close(got, of(tag).view(-1))
        dist.barrier()
        if rank == 0:
            dist.send(of(9), 1, tag=9)
        if rank == 1:
            assert_close(late.get_future().wait(), [first])
            assert (late._source_rank(), first.tolist()) == (0, of(9).view(-1).tolist())

    mpirun_trio.run(case)


def test_a_message_that_does_not_fit_is_an_error(torchrun_pair):
    def case(rank):
        with pytest.raises(ringfuse.MismatchError, match=r"sent 9000 of float64.*expected 9001 of"):
            (dist.recv if rank else dist.send)(of(0, 9000 + rank), 1 - rank)
        with pytest.raises(ValueError, match="invalid tag -1"):
            dist.isend(of(0), 1 - rank, tag=-1)

    torchrun_pair.run(case)


def test_tensors_need_agree_only_in_their_count(torchrun_pair):
    def case(rank):
        shaped = of(rank, 6).view([(6,), (2, 3)][rank])
        dist.all_reduce(shaped)
        assert_close(shaped.view(-1), of(0, 6) + of(1, 6))
        dist.broadcast(shaped.fill_(rank), 1)
        assert shaped.eq(1).all()

    torchrun_pair.run(case)


def test_calls_on_one_tensor_take_effect_in_order(distributed_job):
    def case(rank):
        size = dist.get_world_size()
        total = sum(of(peer) for peer in range(size))
        parts, x = [torch.zeros_like(total) for _ in range(size)], of(rank)
        dist.all_reduce(x, async_op=True)
        dist.all_reduce(x.t(), async_op=True)  # It goes through a copy.
        dist.all_gather(parts, x, async_op=True)
        dist.all_reduce(parts[0], async_op=True)
        dist.reduce_scatter(share := torch.zeros_like(x), parts, async_op=True)
        dist.barrier()
        wanted = [size * size * total] + [size * total] * (size - 1)
        assert_close([x, *parts, share], [size * total, *wanted, size * wanted[rank]])

    distributed_job.run(case)


@pytest.mark.skipif(DEVICE != "cpu", reason="it reads the tensor while the operation runs")
def test_an_asynchronous_call_starts_when_it_is_made(mpirun_trio):
    def case(rank):
        work, deadline = dist.all_reduce(x := torch.ones(1), async_op=True), time.monotonic() + 60
        while x.item() != 3:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        work.wait()

    mpirun_trio.run(case)


def test_a_groups_timeout_ends_that_group_alone(torchrun_pair):
    def case(rank):
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 0:
            with pytest.raises(ringfuse.ShutdownError, match=r"timeout of 1 s: .*; rank 1 "):
                dist.all_reduce(of(0), group=group)
        dist.barrier()
        with pytest.raises(ringfuse.ShutdownError, match="rank 0 gave up"):
            dist.barrier(group)
        dist.destroy_process_group(group)

    torchrun_pair.run(case)


@newest_torch
def test_a_monitored_barrier_names_the_late_rank_on_all_ranks(mpirun_trio):
    def case(rank):
        group = dist.new_group()
        dist.monitored_barrier(group, timedelta(seconds=60))
        if rank == 2:
            dist.barrier()
        with pytest.raises(
            RuntimeError, match="Rank 2 failed to pass" if rank == 0 else "2 was late"
        ):
            dist.monitored_barrier(group, timedelta(seconds=1))
        if rank != 2:
            dist.barrier()
        dist.monitored_barrier(group, timedelta(seconds=60))
        dist.destroy_process_group(group)

    mpirun_trio.run(case)


@newest_torch
def test_it_shares_a_group_with_another_back_end_and_splits(torchrun_pair):
    def case(rank):
        for backend, is_ours in ("cpu:ringfuse,cuda:gloo", True), ("cuda:ringfuse,cpu:gloo", False):
            group = dist.new_group(backend=backend)
            served = [group._get_backend(torch.device(each)) for each in ("cpu", "cuda")]
            assert [hasattr(each, "communicator") for each in served] == [is_ours, not is_ours]
            dist.all_reduce(x := torch.ones(1), group=group)
            assert x.item() == 2
        for splits, wanted in ([[0], [1]], rank + 1), ([[0, 1]], 3):
            part = dist.split_group(split_ranks=splits)
            dist.all_reduce(x := torch.tensor(rank + 1, device=DEVICE), group=part)
            assert x.item() == wanted

    torchrun_pair.run(case)


def test_torchs_profiler_sees_each_call(torchrun_pair):
    def case(rank):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(of(rank))
            (dist.recv if rank else dist.send)(of(0, 4), 1 - rank)
        ours = [each for each in profile.function_events if each.name.startswith("ringfuse:")]
        return [(each.name, each.input_shapes) for each in ours]

    assert torchrun_pair.run(case) == [
        [("ringfuse:all_reduce", [[2, 3]]), (f"ringfuse:{name}", [[4]])]
        for name in ("send", "recv")
    ]


def test_columns_of_one_matrix_are_exchanged_at_once(torchrun_pair):
    def case(rank):
        matrix, peer = of(rank, 3000, 4), 1 - rank
        works = [dist.irecv(matrix[:, column], peer) for column in (0, 3)]
        for work in works + [dist.isend(matrix[:, column], peer) for column in (1, 2)]:
            work.wait()
        assert_close(matrix[:, [0, 3]], of(peer, 3000, 4)[:, 1:3])

    torchrun_pair.run(case)


def test_messages_on_one_tensor_do_not_wait_for_each_other(torchrun_pair):
    def case(rank):
        peer, count = 1 - rank, 100_000
        x = of(rank, count)
        for work in [dist.isend(x, peer), dist.irecv(x, peer)][::-1]:
            work.wait()
        assert_close(x, of(peer, count))
        works = [dist.irecv(x, peer, tag=tag) for tag in (0, 1)]
        for work in works + [dist.isend(of(7, count), peer, tag=tag) for tag in (0, 1)]:
            work.wait()
        assert_close(x, of(7, count))
        x, y = of(rank, count), of(9, count)
        work = dist.isend(x, 1) if rank == 0 else None
        dist.broadcast(x, 0)
        (work or dist.irecv(y, 0)).wait()
        assert_close([x, y], [of(0, count), of(0 if rank else 9, count)])

    torchrun_pair.run(case)


def test_a_call_reads_what_a_pending_irecv_brings(torchrun_pair):
    def case(rank):
        for convert in torch.clone, torch.t:
            x, wanted = convert(of(rank)), convert(of(0))
            for forward, to, take in (dist.send, 0, dist.recv), (dist.broadcast, 1, dist.broadcast):
                if rank == 1:
                    x.zero_()
                    work = dist.irecv(x, 0)
                    forward(x, to)
                    work.wait()
                    dist.barrier()
                    continue
                time.sleep(0.1)
                dist.send(wanted, 1)
                x.zero_()
                take(x, 1)
                dist.barrier()
                assert_close(x, wanted)

    torchrun_pair.run(case)


def test_a_call_on_another_view_comes_after_a_pending_irecv(torchrun_pair):
    def case(rank):
        matrix, row, both = of(9, 4, 4), of(9, 4), [of(0, 2), of(1, 2)]
        if rank == 0:
            time.sleep(0.1)
            dist.send(of(5, 4, 4), 1)
            dist.recv(row, 1)
            assert_close(row, of(5, 4, 4)[:, 2])
            dist.send(of(5, 4, 4), 1)
            dist.all_gather_into_tensor(row, both[0])
            return
        work = dist.irecv(matrix.t(), 0)
        dist.send(matrix[2], 0)
        work.wait()
        work = dist.irecv(matrix.t(), 0)
        dist.all_gather_into_tensor(matrix[2], both[1])
        work.wait()
        assert_close(matrix[2], torch.cat(both))

    torchrun_pair.run(case)


def test_destroying_a_group_finishes_its_collectives(torchrun_pair):
    def case(rank):
        group, x = dist.new_group(), torch.ones(3, device=DEVICE)
        time.sleep(0.2 * rank)
        dist.all_reduce(x, group=group, async_op=True)
        dist.destroy_process_group(group)
        del group  # Older torch only drops it.
        return x.tolist()

    assert torchrun_pair.run(case) == [[2, 2, 2]] * 2


def test_a_calls_own_timeout_overrides_the_groups(torchrun_pair):
    def case(rank):
        group, options = dist.new_group(timeout=timedelta(seconds=0.3)), dist.AllreduceOptions()
        options.timeout = timedelta(seconds=60)
        time.sleep(rank)
        group.allreduce([x := torch.ones(1, device=DEVICE)], options).wait()
        if rank == 0:
            with pytest.raises(
                ringfuse.ShutdownError, match=r"its timeout of 0\.3 s: rank 0 waits"
            ):
                dist.all_reduce(x.clone(), group=group)
        dist.barrier()
        dist.destroy_process_group(group)
        return x.item()

    assert torchrun_pair.run(case) == [2, 2]


def test_a_strided_parameter_can_be_broadcast_before_backward(torchrun_pair):
    def case(rank):
        weight = of(0).t().requires_grad_()
        loss = (weight * weight).sum()
        dist.broadcast(weight, 0)
        loss.backward()
        assert_close(weight.grad, 2 * of(0).t())

    torchrun_pair.run(case)


def test_the_parts_of_a_reduce_scatter_may_differ_in_size(mpirun_trio):
    def case(rank):
        sizes = [1, 0, 5]
        parts, output = list(of(rank, 6).split(sizes)), of(9, sizes[rank])
        dist.reduce_scatter(output, parts)
        assert_close(output, sum(of(each, 6) for each in range(3)).split(sizes)[rank])
        assert_close(torch.cat(parts), of(rank, 6))

    mpirun_trio.run(case)


FORKED_RANKS = """
import multiprocessing, sys, time, torch, torch.distributed as dist, ringfuse.torch

def main(rank):
    dist.init_process_group("ringfuse", f"file://{sys.argv[1]}", rank=rank, world_size=3)
    group = dist.new_group([0, 1])
    dist.barrier()
    if rank < 2:
        time.sleep(1)
        dist.all_reduce(x := torch.ones(()), group=group)
        sys.stdout.write(f"sum {x.item()}\\n")

ranks = [multiprocessing.get_context("fork").Process(target=main, args=[r]) for r in range(3)]
for each in ranks:
    each.start()
for each in ranks:
    each.join()
"""


def test_a_forked_rank_that_returns_has_left_and_not_died(tmp_path):
    assert succeed(sys.executable, "-c", FORKED_RANKS, tmp_path / "store").count("sum 2.0") == 2
