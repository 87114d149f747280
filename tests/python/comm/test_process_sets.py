"""Process sets and join."""

import contextlib
import ctypes
import os
import time
from pathlib import Path

import numpy as np
import pytest

import ringfuse as rf
from jobs import Job


@pytest.fixture(scope="module", params=["aaa", "aba"])
def trio(request):
    with Job(request.param) as job:
        yield job
        assert job.close() == 0


def test_overlapping_sets_progress_in_any_order(trio):
    def body(rank):
        pairs = [rf.add_process_set([low, (low + 1) % 3]) for low in range(3)]
        assert [each.process_set_id for each in pairs] == [1, 2, 3]
        # Each rank blocks in one set while its neighbour needs it in another.
        later = rf.allreduce_async(10**rank, op=rf.Sum, process_set=pairs[rank - 1])
        sums = [rf.allreduce(10**rank, op=rf.Sum, process_set=pairs[rank]), rf.synchronize(later)]
        assert all(rf.remove_process_set(each) for each in pairs)
        return [int(total) for total in sums]

    assert trio.run(body) == [[11, 101], [110, 11], [101, 110]]


def test_roots_are_global_and_order_is_the_sets(trio):
    def body(rank):
        ends = rf.add_process_set(rf.ProcessSet((2, 0)))
        assert str(ends) == "ProcessSet(process_set_id=1, ranks=[0, 2], mpi_comm=None)"
        assert (ends.size(), ends.included()) == (2, rank != 1)
        seen = None
        if rank == 1:
            for call in (ends.rank, lambda: rf.allreduce(1, process_set=ends)):
                with pytest.raises(ValueError, match="rank 1 is not a member"):
                    call()
        else:
            with pytest.raises(ValueError, match="invalid root rank 1"):
                rf.broadcast(rank, 1, process_set=ends)
            with pytest.raises(rf.MismatchError, match=r"rank 0 has \[1\]; rank 2 has \[3\]"):
                rf.allreduce(np.ones(rank + 1), process_set=ends)
            seen = (
                ends.rank(),
                rf.broadcast_object(f"from {rank}", 2, process_set=ends),
                rf.allgather([rank], process_set=ends).tolist(),
                rf.alltoall([rank, rank + 10], process_set=ends).tolist(),
                rf.reducescatter([rank, 4.0], process_set=ends).tolist(),
            )
        assert rf.remove_process_set(ends)
        assert (ends.process_set_id, ends.size(), rf.remove_process_set(ends)) == (
            None,
            None,
            False,
        )
        with pytest.raises(ValueError, match="does not exist"):
            rf.barrier(ends)
        return seen

    assert trio.run(body) == [
        (0, "from 2", [0, 2], [0, 2], [1.0]),
        None,
        (1, "from 2", [0, 2], [10, 12], [4.0]),
    ]


def test_bad_sets_are_refused_on_every_rank(trio):
    def body(rank):
        for ranks, why in [
            ([0, 1, 2], "already exists"),
            ([0, 3], "from 0 to 2"),
            ([1, 1], "different ranks"),
            ([], "different ranks"),
            ([rank], r"rank 0 gave \[0\] and rank 1 gave \[1\]"),
            ("ab", "rank numbers"),
        ]:
            with pytest.raises(ValueError, match=why):
                rf.add_process_set(ranks)
        return rf.remove_process_set(rf.global_process_set)

    assert trio.run(body) == [False] * 3


def test_sets_come_and_go_without_leaks(trio):
    def body(rank):
        used = []
        for _ in range(12):
            low = rf.add_process_set([0, 1])
            assert low.process_set_id == 1
            if low.included():
                assert rf.allreduce(rank + 1, op=rf.Sum, process_set=low) == 3
            rf.remove_process_set(low)
            used.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
        return used[2], used[-1]

    for early, late in trio.run(body):
        assert late == early


def test_static_sets_and_a_corrected_init():
    def body(rank):
        with pytest.raises(ValueError, match="already exists"):
            rf.init(process_sets=[rf.ProcessSet([0]), rf.ProcessSet([0])])
        assert not rf.is_initialized()
        with pytest.raises(rf.RingfuseError, match="has not been initialized"):
            rf.barrier()
        alone = [rf.ProcessSet([1]), rf.ProcessSet([0, 2])]
        rf.init(process_sets=alone)
        total = rf.allreduce(rank, op=rf.Sum, process_set=alone[rank != 1])
        place = rf.cross_rank(), rf.cross_size(), rf.is_homogeneous()
        return [each.process_set_id for each in alone], int(total), place

    with Job("aab", init=False) as job:
        assert job.run(body) == [
            ([1, 2], 2, (0, 2, False)),
            ([1, 2], 1, (0, 1, False)),
            ([1, 2], 2, (1, 2, False)),
        ]


def test_joined_ranks_change_nothing_but_count_in_averages(trio):
    def body(rank):
        seen = []
        for _ in range([2, 5, 3][rank]):
            x = np.full(2_000, rank + 2.0, np.float32)
            cases = (rf.Sum, x), (rf.Average, x), (rf.Min, x), (rf.Max, -x), (rf.Product, x)
            seen.append([float(rf.allreduce(values, op=op)[-1]) for op, values in cases])
        last = rf.join()
        return seen[-1], last, int(rf.allreduce(1, op=rf.Sum))

    assert trio.run(body) == [
        ([9, 3, 2, -2, 24], 1, 3),
        ([3, 1, 3, -3, 3], 1, 3),
        ([7, np.float32(7) / 3, 3, -3, 12], 1, 3),
    ]


def test_join_fails_what_needs_every_rank(trio):
    def body(rank):
        if rank != 0:
            for call in (rf.allgather, rf.alltoall, rf.reducescatter, lambda x: rf.broadcast(x, 1)):
                with pytest.raises(rf.RingfuseError, match="not supported with Join, and rank 0"):
                    call(np.ones(3))
            with pytest.raises(rf.MismatchError, match="shapes"):
                rf.allreduce(np.ones(rank))
            rf.barrier()
            time.sleep(0.3 * (rank == 1))
        return rf.join(), rf.join() in range(3)

    assert trio.run(body) == [(1, True)] * 3


def threads_of_ringfuse():
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # It has just ended.
            names.append(path.read_text().strip())
    return sorted(name for name in names if name.startswith("ringfuse-"))


@pytest.mark.quick_only("aab")
@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_sets_have_threads_of_their_own_only_while_they_work_in_the_background(hosts):
    def case(rank):
        rf.barrier()
        before = threads_of_ringfuse()
        sets = [rf.add_process_set(ranks) for ranks in ([0, 1], [0, 2], [1, 2])]
        mine = [each for each in sets if each.included()]
        assert threads_of_ringfuse() == before
        for _ in range(2):
            handles = [rf.allreduce_async(np.ones(3), op=rf.Sum, process_set=each) for each in mine]
            while not all(map(rf.poll, handles)):
                time.sleep(0.01)
            assert [rf.synchronize(handle).tolist() for handle in handles] == [[2, 2, 2]] * 2
            while threads_of_ringfuse() != before:
                time.sleep(0.05)
        return before.count("ringfuse-ctl")

    with Job(hosts) as job:
        assert job.run(case) == [1, 1, 1]


def test_a_set_whose_thread_cannot_start_fails_the_job_and_names_the_limit():
    def case(rank):
        pair = rf.add_process_set([0, 1])
        if rank == 0:  # No stack of that size can be mapped.
            libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_attr_init(attributes)
            libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
            libc.pthread_setattr_default_np(attributes)

        def work():
            if pair.included():
                rf.synchronize(rf.allreduce_async(np.ones(3), process_set=pair))
            rf.barrier()

        with pytest.raises(rf.RingfuseError, match=r"cannot start a thread.*ulimit -u"):
            work()

    with Job("aaa") as job:
        job.run(case)
