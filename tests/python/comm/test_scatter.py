"""Alltoall, reducescatter, the grouped forms, compression and Adasum, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import ringfuse as rf
from oracles import adasum, noise

REDUCE = {rf.Sum: np.sum, rf.Min: np.min, rf.Max: np.max, rf.Product: np.prod, rf.Average: np.mean}


@pytest.mark.parametrize("rows", [0, 1, 7, 40_003])
def test_reducescatter_gives_low_ranks_the_spare_rows(job, rows):
    def body(rank):
        x = np.asfortranarray(noise(rank, rows, 3))
        return {op: rf.reducescatter(x, op=op) for op in REDUCE}

    inputs = [noise(rank, rows, 3) for rank in range(job.size)]
    for rank, results in enumerate(job.run(body)):
        for op, reduce in REDUCE.items():
            wanted = np.array_split(reduce(inputs, axis=0), job.size)[rank]
            np.testing.assert_allclose(results[op], wanted, rtol=1e-12, atol=1e-14)


def test_grouped_reducescatter_scales_and_mixes_dtypes(job):
    def tensors(rank):
        return [np.arange(11) * (rank + 1), np.full((4, 2), rank, np.float32), np.arange(3)]

    def body(rank):
        return rf.grouped_reducescatter(
            tensors(rank), op=rf.Sum, prescale_factor=2, postscale_factor=3
        )

    totals = [6 * sum(each) for each in zip(*map(tensors, range(job.size)))]
    for rank, results in enumerate(job.run(body)):
        assert isinstance(results, list)
        for result, total in zip(results, totals):
            np.testing.assert_array_equal(
                result, np.array_split(total, job.size)[rank], strict=True
            )


def test_alltoall_with_uneven_splits_and_rows_left_over(job):
    size = job.size

    def splits(rank):
        return [(rank + 2 * peer) % 3 * 9_001 for peer in range(size)]

    def body(rank):
        return rf.alltoall(noise(rank, sum(splits(rank)) + 2, 2), np.array(splits(rank), np.int32))

    sent = [
        np.split(noise(rank, sum(splits(rank)) + 2, 2), np.cumsum(splits(rank)))
        for rank in range(size)
    ]
    for rank, (rows, counts) in enumerate(job.run(body)):
        np.testing.assert_array_equal(rows, np.concatenate([parts[rank] for parts in sent]))
        assert counts.dtype == np.int32
        assert counts.tolist() == [splits(peer)[rank] for peer in range(size)]


def test_alltoall_without_splits_transposes(job):
    size = job.size
    matrix = np.arange(size * size).reshape(size, size)

    def body(rank):
        return rf.alltoall(matrix[rank]), rf.synchronize(rf.alltoall_async(matrix[rank]))

    for rank, (alone, (rows, counts)) in enumerate(job.run(body)):
        assert alone.tolist() == rows.tolist() == matrix[:, rank].tolist()
        assert counts.tolist() == [1] * size


def test_bad_splits_are_refused_and_never_leave_a_rank_waiting(pair):
    def body(rank):
        for splits in ([1], [3, 1], [-1, 2], [0.5, 1], np.ones((2, 1), int), None):
            with pytest.raises(ValueError, match="splits"):
                rf.alltoall(np.zeros(3), splits)
        with pytest.raises(rf.MismatchError, match=r"rank 1 has invalid ones .*splits \[9, 0\]"):
            rf.alltoall(np.zeros(3), [9 * rank, 0])
        with pytest.raises(ValueError, match="rank-zero"):
            rf.reducescatter(1.0)
        with pytest.raises(rf.RingfuseError, match="rank-zero"):
            rf.alltoall(1.0)
        return rf.alltoall([rank, rank]).tolist()

    assert pair.run(body) == [[0, 1], [0, 1]]


def test_grouped_allgather(job):
    def tensors(rank):
        return [noise(rank, rank, 2), np.full(2, rank % 2 == 0), noise(rank, 3)]

    wanted = [np.concatenate(each) for each in zip(*map(tensors, range(job.size)))]
    for results in job.run(lambda rank: rf.grouped_allgather(tensors(rank))):
        assert isinstance(results, tuple)
        for result, whole in zip(results, wanted):
            np.testing.assert_array_equal(result, whole, strict=True)


@pytest.mark.parametrize(("name", "wire"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_compression_rounds_each_input_and_the_result(pair, name, wire):
    def tensors(rank):
        singles = noise(rank, 70_001).astype(np.float32)
        return [singles, singles[:999:3].astype(np.float64)[::-1], np.array([2049 + rank])]

    def body(rank):
        compression = getattr(rf.Compression, name)
        return rf.grouped_allreduce(tensors(rank), op=rf.Sum, compression=compression)

    for results in pair.run(body):
        for result, a, b in zip(results, tensors(0), tensors(1)):
            wanted = a + b if a.dtype.kind == "i" else a.astype(wire) + b.astype(wire)
            np.testing.assert_array_equal(result, wanted.astype(a.dtype), strict=True)


def test_adasum_follows_the_formula_for_each_tensor(job):
    def tensors(rank):
        return [noise(rank, 50_001) + 0.2, noise(rank, 3, 2), np.zeros(2), np.ones(1)]

    def body(rank):
        try:
            return rf.grouped_allreduce(tensors(rank), op=rf.Adasum)
        except NotImplementedError as error:
            return str(error)

    for results in job.run(body):
        if job.size > 2:
            assert f"a power of two of ranks, not {job.size}" in results
            continue
        for result, each in zip(results, zip(*map(tensors, range(job.size)))):
            np.testing.assert_allclose(result, adasum(each), rtol=1e-10, atol=1e-12)
