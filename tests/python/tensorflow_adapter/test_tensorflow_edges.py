"""Where TensorFlow's adapter could give a wrong number: memory, refusals, gradients and dtypes."""

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf

import ringfuse as rf
from adapter_support import assert_keeps_place
from jobs import on_ranks
from oracles import TIES_AND_ZEROS, gradient_of_reduction
from tensorflow_support import (
    assert_close,
    compiled,
    eager_and_traced,
    evaluate,
    gradient_of,
    in_each_mode,
    of_all,
)


class Immutable:
    """As JAX's arrays: the capsule has no flags."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __getitem__(self, index):
        return Immutable(self.array[index])

    def __setitem__(self, index, value):
        raise TypeError("immutable")


@on_ranks("tf_pair")
def test_what_its_library_holds_immutable_is_not_written(rank):
    for constant in tf.constant([1.0 + rank]), Immutable(np.array([1.0 + rank])):
        for call in rf.allreduce_, lambda x: rf.broadcast_async_(x, 0):
            with pytest.raises(ValueError, match="holds immutable"):
                call(constant)
        with pytest.raises(ValueError, match="holds immutable"):
            rf.grouped_allreduce_([constant])
        assert np.asarray(rf.allreduce(constant)).tolist() == [1.5]


@on_ranks("tf_trio")
def test_a_refused_call_keeps_its_place(rank):
    def sparse(x, bad):
        slices = tf.IndexedSlices(x, tf.range(6), [6])
        return tf.convert_to_tensor(hvd.allreduce(slices, op=hvd.Max if bad else hvd.Average))

    @tf.function(input_signature=[tf.TensorSpec([6], tf.float64), tf.TensorSpec(None, tf.int32)])
    def dealt(x, splits):
        return hvd.alltoall(x, splits)[0]

    for call in (
        lambda x, bad: hvd.allreduce(None if bad else x),
        lambda x, bad: hvd.allreduce(x, op=9 if bad else None, name="named"),
        lambda x, bad: hvd.grouped_allreduce([x, tf.as_string(x) if bad else x])[0],
        lambda x, bad: hvd.grouped_allgather([None if bad else x])[0],
        lambda x, bad: hvd.reducescatter(x, compression="fp16" if bad else hvd.Compression.none),
        lambda x, bad: hvd.broadcast(x, 0.5 if bad else 0),
        lambda x, bad: dealt(x, [[2, 2, 2]] if bad else [2, 2, 2]),
        sparse,
    ):
        assert_keeps_place(call, tf.constant)


@in_each_mode
@on_ranks("tf_trio")
def test_min_max_and_product_have_their_derivative(rank, mode):
    weights = of_all(6)
    rows = np.kron(np.eye(3), np.ones(2)) * weights  # What each rank's share of the rows weighs.
    for op, scales in ("Min", (1, 1)), ("Max", (1, 1)), ("Max", (-2, 3)), ("Product", (2, 0.5)):
        options = dict(zip(("prescale_factor", "postscale_factor"), scales), op=getattr(hvd, op))

        def gradients(options=options):
            x, own = TIES_AND_ZEROS[rank], weights[rank]
            return (
                gradient_of(lambda x: hvd.allreduce(x, **options), x, own),
                gradient_of(lambda x: hvd.reducescatter(x, **options), x, own[2 * rank :][:2]),
            )

        expected = [
            gradient_of_reduction(op, TIES_AND_ZEROS, each, rank, *scales)
            for each in (weights, rows)
        ]
        assert_close(evaluate(mode, gradients), expected)


@on_ranks("tf_pair")
def test_adasum_has_no_gradient(rank):
    with pytest.raises(NotImplementedError, match="no gradient"):
        gradient_of(lambda x: hvd.allreduce(x, op=hvd.Adasum), np.ones(2), 1)


@eager_and_traced
@on_ranks("tf_trio")
def test_a_sparse_average_of_integers_is_in_floats(rank, mode):
    def average():
        return hvd.allreduce(tf.IndexedSlices(tf.constant([1, 2]), tf.constant([0, 1]), [2]))

    dense = evaluate(mode, lambda: tf.convert_to_tensor(average()))
    assert dense.dtype == np.float64
    assert_close(dense, np.array([1, 2]))


@pytest.mark.parametrize("case", ["unequal", "one is empty", "masked"])
@eager_and_traced
@on_ranks("tf_keras_job")
def test_batch_normalization_weighs_each_rank_by_its_batch(rank, mode, case):
    whole, weights = (np.concatenate(of_all(3, 2, 4, seed=s)).astype("float32") for s in (0, 1))
    mask = np.arange(12).reshape(6, 2) % 5 > 0 if case == "masked" else None
    mine = np.split(np.arange(6), [0 if case == "one is empty" else 1])[rank]

    def run(layer, rows):
        x = tf.constant(whole[rows])
        layer.build(x.shape)

        def step():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, training=True, mask=None if mask is None else tf.constant(mask[rows]))
                loss = tf.reduce_sum(y * weights[rows])
            return y, tape.gradient(loss, x)

        return *map(np.asarray, compiled(mode, step)()), layer.get_weights()

    y, gradient, state = run(tf.keras.layers.BatchNormalization(momentum=0.5), np.arange(6))
    got = run(hvd.SyncBatchNormalization(momentum=0.5), mine)
    assert_close(got, (y[mine], gradient[mine], state), 2e-4)


@eager_and_traced
@on_ranks("tf_pair")
def test_float8_can_be_moved_and_only_moved(rank, mode):
    dtype = tf.dtypes.experimental.float8_e5m2
    own = tf.constant(np.array([rank, 2], dtype.as_numpy_dtype))
    moved = evaluate(mode, lambda: (hvd.allgather(own), hvd.broadcast(own, 1)))
    assert [each.dtype for each in moved] == [dtype.as_numpy_dtype] * 2
    assert [each.astype(float).tolist() for each in moved] == [[0, 2, 1, 2], [1, 2]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="unsupported dtype float8_e5m2"):
        evaluate(mode, lambda: hvd.allreduce(own))


@eager_and_traced
@on_ranks("tf_pair")
def test_a_variable_of_no_fixed_shape_is_broadcast_and_trained(rank, mode):
    x = tf.Variable([1.0 + rank] * 2, shape=tf.TensorShape(None))

    def step():
        hvd.broadcast_variables([x], 1)
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_sum(x * x) * rank
        return tape.gradient(loss, [x])[0]

    assert evaluate(mode, step).tolist() == [2, 2]
