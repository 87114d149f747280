"""The collectives on real ranks, against NumPy."""

import random
import threading

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ringfuse as rf
from jobs import Job

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
COMPLEX = [np.dtype(np.complex64), np.dtype(np.complex128)]
ORACLES = {rf.Sum: np.sum, rf.Average: np.mean, rf.Min: np.min, rf.Max: np.max, rf.Product: np.prod}


def values(rank, shape, dtype):
    """Small whole numbers, whose sums and products are exact in every dtype."""
    generator = np.random.default_rng(rank)
    real = generator.integers(0 if np.dtype(dtype).kind in "ub" else -2, 3, shape)
    return np.asarray(real * (1 + 2j) if np.dtype(dtype).kind == "c" else real).astype(dtype)


def reduced(op, shape, dtype):
    wide = np.complex128 if np.dtype(dtype).kind == "c" else np.float64
    everyone = [values(rank, shape, dtype).astype(wide) for rank in range(rf.size())]
    if op == rf.Average and wide is np.complex128:  # NumPy divides by a rounded reciprocal here.
        total = np.sum(everyone, axis=0)
        return (total.real / rf.size() + 1j * (total.imag / rf.size())).astype(dtype)
    return np.asarray(ORACLES[op](everyone, axis=0)).astype(dtype)


def same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.alternate
@pytest.mark.quick_only("three hosts")
def test_every_dtype_op_and_shape(job):
    def case(rank):
        for dtype in INTEGERS + FLOATS + COMPLEX:
            for op in (rf.Sum, rf.Average) if dtype in COMPLEX else ORACLES:
                for shape in [(), (0, 3), (17, 3), (40_001,)]:
                    mine = values(rank, shape, dtype)
                    same(rf.allreduce(mine, op=op), reduced(op, shape, dtype))
                    same(mine, values(rank, shape, dtype))
                    assert rf.allreduce_(mine, op=op) is mine
                    same(mine, reduced(op, shape, dtype))

    job.run(case)


def test_scales_and_compression(job):
    def case(rank):
        mine, total = values(rank, 100, "f4"), reduced(rf.Sum, 100, "f4")
        same(rf.allreduce(mine, op=rf.Sum, prescale_factor=4, postscale_factor=0.5), 2 * total)
        assert rf.allreduce(np.float16(60000)) == 60000
        third = np.full(3, 1 / 3)
        same(
            rf.allreduce(third, op=rf.Max, compression=rf.Compression.fp16),
            third.astype("f2").astype("f8"),
        )

    job.run(case)


@pytest.mark.alternate
@pytest.mark.full
@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_four_ranks_average_the_largest_float16s(hosts):
    def case(rank):
        for count in 1, 1 << 20:  # They take different algorithms.
            same(rf.allreduce(np.full(count, 60000, "f2")), np.full(count, 60000, "f2"))

    with Job(hosts) as job:
        job.run(case)


def test_ranks_may_differ_in_layout(job):
    def case(rank):
        shape = (50, 30, 20)
        layouts = [
            np.zeros(shape, "f4", order="F"),
            np.zeros((100, 30, 40), "f4")[::-2, :, 1::2],
            np.zeros(4 * 30_000 + 1, "u1")[1:].view("f4").reshape(shape),
            np.zeros(shape, "f4"),
        ]
        for turn in range(len(layouts)):
            mine = layouts[(rank + turn) % len(layouts)]
            mine[...] = values(rank, shape, "f4")
            same(rf.allreduce_(mine, op=rf.Sum), reduced(rf.Sum, shape, "f4"))
        assert not layouts[1].base[::2].any()
        same(rf.allreduce(np.broadcast_to(1, (3, 4)), op=rf.Sum), np.full((3, 4), rf.size()))

    job.run(case)


def test_groups_mix_dtypes(job):
    def case(rank):
        members = [((3, 2), "f4"), (0, "f4"), (70_000, "i8"), (5, "f4")]
        expected = [reduced(rf.Sum, *member) for member in members]
        for call, kind, in_place in [
            (rf.grouped_allreduce, list, False),
            (rf.grouped_allreduce_, tuple, True),
            (rf.grouped_allreduce_async, tuple, False),
            (rf.grouped_allreduce_async_, tuple, True),
        ]:
            mine = [values(rank, *member) for member in members]
            outputs = call(iter(mine), op=rf.Sum)
            outputs = rf.synchronize(outputs) if isinstance(outputs, int) else outputs
            assert type(outputs) is kind
            assert [a is b for a, b in zip(outputs, mine)] == [in_place] * len(members)
            for output, wanted in zip(outputs, expected):
                same(output, wanted)
        assert rf.grouped_allreduce([]) == []

    job.run(case)


def test_broadcast_from_every_root(job):
    def case(rank):
        for root in range(rf.size()):
            for shape, dtype in [((), "f8"), ((7, 3), bool), (300_000, "i2")]:
                expected = values(root, shape, dtype)
                same(rf.broadcast(values(rank, shape, dtype), root), expected)
                same(rf.broadcast_(values(rank, shape, dtype), root), expected)
                for start in (rf.broadcast_async, rf.broadcast_async_):
                    same(rf.synchronize(start(values(rank, shape, dtype), root)), expected)

    job.run(case)


def test_allgather_takes_uneven_rows(job):
    def case(rank):
        for rows, row, dtype in [(1, (), bool), (2, (0,), "f4"), (9000, (2, 3), FLOATS[1])]:
            everyone = [values(r, (rows * (r % 3), *row), dtype) for r in range(rf.size())]
            same(rf.allgather(everyone[rank]), np.concatenate(everyone))
            same(rf.synchronize(rf.allgather_async(everyone[rank])), np.concatenate(everyone))

    job.run(case)


def test_names_pair_up_in_any_order_from_any_thread(job):
    def case(rank):
        tensors = {f"layer {i}": np.full(i * 37, i + rank) for i in range(120)}
        names = random.Random(rank).sample(sorted(tensors), len(tensors))
        handles = []

        def submit(share):
            handles.extend(rf.allreduce_async_(tensors[n], name=n, op=rf.Sum) for n in share)

        threads = [threading.Thread(target=submit, args=[names[i::3]]) for i in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        while not rf.poll(handles[0]):
            pass
        for handle in handles:
            rf.synchronize(handle)
        for i, tensor in enumerate(tensors.values()):
            same(tensor, np.full(i * 37, i * rf.size() + sum(range(rf.size()))))

    job.run(case)


def test_objects(job):
    def case(rank):
        last = rf.size() - 1
        mine = {"rank": rank, "code": lambda: rank}
        received = rf.broadcast_object(mine if rank == last else None, last)
        assert (received["rank"], received["code"]()) == (last, last)
        assert (received is mine) == (rank == last)
        assert rf.allgather_object("x" * rank, "texts") == ["x" * r for r in range(rf.size())]

        awkward = threading.Lock() if rank == last else None
        for call in (
            lambda: rf.broadcast_object(awkward, last),
            lambda: rf.allgather_object(awkward),
        ):
            with pytest.raises(TypeError if rank == last else rf.RingfuseError, match="pickle"):
                call()

    job.run(case)


def test_who_is_where(job):
    places = job.run(lambda _: (rf.rank(), rf.size(), rf.local_rank(), rf.local_size()))
    hosts = job.run(lambda _: __import__("os").environ["RINGFUSE_HOST_ID"])
    assert places == [
        (rank, len(hosts), hosts[:rank].count(host), hosts.count(host))
        for rank, host in enumerate(hosts)
    ]
