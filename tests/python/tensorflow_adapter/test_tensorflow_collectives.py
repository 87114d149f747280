"""The collectives of `horovod.tensorflow`, against NumPy: eager, traced, and in v1 sessions."""

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from adapter_support import process_set_of
from jobs import on_ranks
from tensorflow_support import assert_close, draw, evaluate, gradient_of, in_each_mode, of_all

ORACLES = {hvd.Sum: np.sum, hvd.Min: np.min, hvd.Max: np.max, hvd.Product: np.prod}
NUMBERS = ["uint8", "int8", "int32", "int64", "float16", "float32", "float64"]


@in_each_mode
@on_ranks("tf_trio")
def test_allreduce(rank, mode):
    def build():
        whole = [draw(rank, 2, 3, dtype="int8").astype(dtype) for dtype in NUMBERS]
        x = tf.constant(draw(rank, 5))
        scaled = hvd.allreduce(x, prescale_factor=0.5, postscale_factor=3.0)
        assert scaled.shape == [5]
        by_op = [hvd.allreduce(x, op=op) for op in ORACLES]
        return [hvd.allreduce(each) for each in whole], by_op, scaled, hvd.allreduce(float(rank))

    averages, by_op, scaled, scalar = evaluate(mode, build)
    for got, dtype in zip(averages, NUMBERS):
        assert got.dtype == dtype
        assert_close(got, of_all(2, 3, dtype="int8").mean(0).astype(dtype), 1e-6)
    assert_close(by_op, [oracle(of_all(5), 0) for oracle in ORACLES.values()])
    assert_close([scaled, scalar], [1.5 * of_all(5).mean(0), 1.0])


class Halving:
    compress = staticmethod(lambda tensor: (tf.cast(tensor / 2, tf.float32), tensor.dtype))
    decompress = staticmethod(lambda tensor, dtype: tf.cast(tensor, dtype) * 2)


@in_each_mode
@on_ranks("tf_pair")
def test_compression_and_adasum(rank, mode):
    def build():
        x = tf.constant(draw(rank, 5))
        packed, context = hvd.Compression.fp16.compress(x)
        assert packed.dtype == tf.float16
        assert hvd.Compression.fp16.decompress(packed, context).dtype == tf.float64
        narrow = [hvd.allreduce(x, compression=c) for c in (hvd.Compression.fp16, Halving)]
        return *narrow, hvd.allreduce(x, op=hvd.Adasum)

    half, own, adasum = evaluate(mode, build)
    assert_array_equal(half, of_all(5).astype("float16").mean(0, "float32").astype("float16"))
    assert_close(own, of_all(5).mean(0), 1e-6)
    a, b = of_all(5)
    assert_close(adasum, (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b)


@in_each_mode
@on_ranks("tf_trio")
def test_the_collectives_that_move_rows(rank, mode):
    dtypes = ["bool", "uint16", "int16", "int32", "bfloat16", "float64"]

    def rows(rank, dtype):
        return draw(rank, rank, 2, dtype=tf.as_dtype(dtype).as_numpy_dtype)

    def build():
        gathered = hvd.allgather(rows(rank, "float64"))
        assert tf.executing_eagerly() or gathered.shape.as_list() == [None, 2]
        return (
            [gathered, *hvd.grouped_allgather([rows(rank, dtype) for dtype in dtypes])],
            [hvd.broadcast(tf.cast(draw(rank, 2) // 3, dtype), 2) for dtype in dtypes],
            hvd.alltoall(draw(rank, 6, 2)),
            hvd.alltoall(draw(rank, 6), splits=[0, 1, rank + 1]),
            hvd.reducescatter(draw(rank, 7, 2)),
            hvd.grouped_reducescatter([draw(rank, 4), draw(rank, 3, 2)], op=hvd.Sum),
        )

    gathered, roots, even, (uneven, received), share, shares = evaluate(mode, build)
    for got, root, dtype in zip(gathered[1:], roots, dtypes):
        assert_array_equal(got, np.concatenate([rows(r, dtype) for r in range(3)]), strict=True)
        assert_array_equal(root, (draw(2, 2) // 3).astype(got.dtype), strict=True)
    assert_array_equal(gathered[0], gathered[-1])
    assert_close(even, np.concatenate(of_all(6, 2)[:, 2 * rank : 2 * rank + 2]))
    parts = [np.split(draw(r, 6), [0, 1, r + 2])[rank] for r in range(3)]
    assert_close(uneven, np.concatenate(parts))
    assert_array_equal(received, np.int32([len(part) for part in parts]), strict=True)
    assert_close(share, np.array_split(of_all(7, 2).mean(0), 3)[rank])
    assert_close(shares, [np.array_split(of_all(*s).sum(0), 3)[rank] for s in ([4], [3, 2])])


@in_each_mode
@on_ranks("tf_trio")
def test_indexed_slices_stay_sparse(rank, mode):
    def slices(rank):
        return draw(rank, rank + 1, 2), np.arange(rank + 1) * 2

    def build():
        mine = tf.IndexedSlices(*map(tf.constant, slices(rank)), tf.constant([5, 2]))
        assert hvd.grouped_allreduce([]) == hvd.grouped_allgather([]) == []
        for refused in {"op": hvd.Max}, {"prescale_factor": 2.0}:
            with pytest.raises(NotImplementedError, match="IndexedSlices"):
                hvd.allreduce(mine, **refused)
        average = hvd.allreduce(mine)
        before, total, after = hvd.grouped_allreduce([rank, mine, draw(rank, 2)], op=hvd.Sum)
        return average.values, average.indices, average.dense_shape, before, total.values, after

    values, indices = map(np.concatenate, zip(*map(slices, range(3))))
    expected = values / 3, indices, np.array([5, 2]), 3, values, of_all(2).sum(0)
    assert_close(evaluate(mode, build), expected)


@in_each_mode
@on_ranks("tf_trio")
def test_gradients_follow_horovods_rules(rank, mode):
    def weights(rank, rows):
        return draw(rank, rows, 2, seed=1)

    def grouped(x):
        return tf.add_n(hvd.grouped_allreduce([x, 2 * x, tf.constant(1), x * x], op=hvd.Sum)[:2])

    scales = {"prescale_factor": 0.5, "postscale_factor": 4.0}
    cases = [  # The function, and the rows of its input and of its output.
        (lambda x: hvd.allreduce(x, **scales), 3, 3),
        (grouped, 3, 3),
        (hvd.allgather, rank + 1, 6),
        (lambda x: hvd.broadcast(x, 1), 3, 3),
        (lambda x: hvd.alltoall(x, [1, 1, 1])[0], 4, 3),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum, **scales), 3, 1),
        (lambda x: hvd.grouped_reducescatter([x])[0], 3, 1),
        (lambda x: tf.gather(hvd.allreduce(x), [0, 1, 2]), 3, 3),  # Its gradient is sparse.
    ]
    got = evaluate(
        mode, lambda: [gradient_of(f, draw(rank, n, 2), weights(rank, m)) for f, n, m in cases]
    )
    all_3, all_6, all_1 = (of_all(rows, 2, seed=1) for rows in (3, 6, 1))
    expected = [
        2 * all_3.mean(0),
        3 * all_3.sum(0),
        np.split(all_6.mean(0), [1, 3])[rank],
        all_3.mean(0) * (rank == 1),
        np.concatenate([all_3[:, rank], np.zeros((1, 2))]),
        6 * all_1[:, 0],
        all_1[:, 0],
        all_3.mean(0),
    ]
    assert_close(got, expected)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "traced"])
def test_a_second_derivative_through_a_function(tf_pair, wrap):
    traced = wrap is tf.function

    def case(rank):
        def cube(x):
            return hvd.allreduce(x, op=hvd.Sum) ** 3

        x = tf.Variable(rank + 1.0)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                y = (tf.function(cube) if traced else cube)(x)
            first = inner.gradient(y, x)
        return float(first), float(outer.gradient(first, x))

    # Both ranks' losses are (a + b)³, and the sum of those is what a Sum differentiates.
    assert tf_pair.run(case) == [(2 * 3 * 3**2, 2 * 2 * 6 * 3)] * 2


@in_each_mode
@on_ranks("tf_trio")
def test_process_sets_and_the_jobs_facts(rank, mode):
    with process_set_of([0, 2]) as ends:
        number, member = ends.process_set_id, rank != 1

        def facts():
            counts = hvd.size_op(), hvd.size_op(number), hvd.local_size_op()
            included = hvd.process_set_included_op(number), hvd.process_set_included_op(9)
            return hvd.rank_op(), hvd.local_rank_op(), *counts, *included

        got = evaluate(mode, facts)
        assert got == (rank, [0, 1, 0][rank], 3, 2, [2, 2, 1][rank], member, -3)
        assert {(each.dtype.name, each.shape) for each in got} == {("int32", ())}
        if not member:
            with pytest.raises(tf.errors.InvalidArgumentError, match="not a member"):
                evaluate(mode, lambda: hvd.allreduce(1.0, process_set=ends))
            return

        def build():
            x, within = draw(rank, 2), {"process_set": ends}
            gathered = gradient_of(lambda x: hvd.allgather(x, **within), x, draw(rank, 4))
            return hvd.allreduce(x, **within), hvd.broadcast(x, 2, **within), gathered

        pair = of_all(2, ranks=[0, 2])
        rows = np.split(of_all(4, ranks=[0, 2]).mean(0), 2)[rank // 2]
        assert_close(evaluate(mode, build), (pair.mean(0), pair[1], rows))
        assert hvd.allgather_object(rank, process_set=ends) == [0, 2]
        assert hvd.broadcast_object({"rank": rank}, 2, None, "named", ends) == {"rank": 2}


@in_each_mode
@on_ranks("tf_trio")
def test_join(rank, mode):
    if rank > 0:
        sparse = lambda: tf.IndexedSlices(tf.constant([6.0]), tf.constant([rank]))  # noqa: E731
        got = evaluate(mode, lambda: (hvd.allreduce(3.0), hvd.allreduce(sparse()).values))
        assert_close(got, (2.0, np.array([2.0, 2.0])))
        with pytest.raises(tf.errors.FailedPreconditionError, match="not supported with Join"):
            evaluate(mode, lambda: hvd.broadcast(1, 1))
    if rank == 2:
        assert evaluate(mode, lambda: hvd.allreduce(5, op=hvd.Sum)) == 5
    last = evaluate(mode, hvd.join)
    assert (last, last.dtype) == (2, "int32")


@in_each_mode
@on_ranks("tf_pair")
def test_errors_have_tensorflows_types(rank, mode):
    mismatch, invalid = tf.errors.FailedPreconditionError, tf.errors.InvalidArgumentError
    cases = [
        (
            mismatch,
            "Mismatched ALLREDUCE tensor shapes",
            lambda: hvd.allreduce(tf.ones(rank + 1), name="../x"),
        ),
        (mismatch, "Mismatched data types", lambda: hvd.allgather([[1], [1.0]][rank])),
        (mismatch, "Mismatched root ranks", lambda: hvd.broadcast(1, rank)),
        (mismatch, "reduction operation", lambda: hvd.allreduce(1, op=rank)),
        (mismatch, "rank-zero tensor", lambda: hvd.allgather(1)),
        (invalid, "splits", lambda: hvd.alltoall([1, 2, 3])),
        (invalid, "splits", lambda: hvd.alltoall([1, 2], [1.0, 1.0])),
        (invalid, "invalid root rank", lambda: hvd.broadcast(1, 2)),
        (ValueError, "does not exist", lambda: hvd.allreduce(1, process_set=hvd.ProcessSet([0]))),
        (invalid, "does not exist", lambda: hvd.size_op(7)),
        (invalid, "unsupported dtype string", lambda: hvd.broadcast("text", 0)),
    ]
    for kind, phrase, build in cases:
        with pytest.raises(kind, match=phrase):
            evaluate(mode, build)
    assert evaluate(mode, lambda: hvd.allreduce(1, op=hvd.Sum, name="../x")) == 2
    with pytest.raises(ValueError, match="not both"):
        evaluate(mode, lambda: hvd.allreduce(1, average=True, op=hvd.Sum))


@on_ranks("tf_pair")
def test_the_gradient_of_alltoall_takes_an_upstream_of_another_dtype(rank):
    rows = tf.ones([4], tf.float64)
    with tf.GradientTape() as tape:
        tape.watch(rows)
        received = hvd.alltoall(rows)
    assert tape.gradient(received, rows, tf.fill([4], 1.0 + rank)).numpy().tolist() == [1, 1, 2, 2]
