"""`smdistributed.dataparallel.tensorflow`, and the examples on TensorFlow."""

import runpy
import sys
from unittest import mock

import numpy as np
import pytest
import smdistributed.dataparallel
import smdistributed.dataparallel.tensorflow as sdp
import smdistributed.dataparallel.tensorflow.keras as sdp_keras
import tensorflow as tf

from adapter_support import counting_reductions, run_example, shared_directory
from jobs import ROOT, on_ranks, succeed
from keras_support import (
    assert_replicas_equal,
    assert_same_arrays,
    fit_alone,
    fit_on_ranks,
    keras,
    sgd,
    small_model,
)
from ringfuse.cnn import load_fashion_mnist
from tensorflow_support import assert_close, draw, evaluate, in_each_mode, of_all, v1

EXAMPLES = pytest.mark.parametrize("example", ["keras", "smdistributed"])


@on_ranks("tf_trio")
def test_the_job_starts_once(rank):
    assert smdistributed.dataparallel.__version__ == "1.4.0"
    with pytest.raises(RuntimeError, match="called already"):
        sdp.init()
    sdp.shutdown()
    sdp.init()
    assert (sdp.rank(), sdp.size()) == (rank, 3)
    assert (sdp.local_rank(), sdp.local_size()) == [(0, 2), (1, 2), (0, 1)][rank]


@in_each_mode
@on_ranks("tf_pair")
def test_the_collectives(rank, mode):
    ops = sdp.ReduceOp.AVERAGE, sdp.ReduceOp.SUM, sdp.ReduceOp.MIN, sdp.ReduceOp.MAX

    def build():
        x = sdp.overlap(tf.constant(draw(rank, 3)))
        order = [3, 2, 1, 0] if rank and mode != "eager" else range(4)
        by_op = {index: sdp.allreduce(x, index, 4, op=ops[index]) for index in order}
        assert sdp.allreduce(None, 0, 1) is None
        return (
            by_op,
            sdp.oob_allreduce(x),
            sdp.broadcast(x, 1),
            sdp.oob_allreduce(x, sdp.Compression.fp16),
        )

    *exact, half = evaluate(mode, build)
    both = of_all(3)
    assert_close(
        exact, [both.mean(0), both.sum(0), both.min(0), both.max(0), both.mean(0), both[1]]
    )
    assert 0 < np.abs(half - both.mean(0)).max() < 4e-3


@on_ranks("tf_pair")
def test_tapes_and_variables_within_a_function(rank):
    x = tf.Variable([1.0 + rank])

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            y = x * x
        [gradient] = sdp.DistributedGradientTape(tape, op=sdp.ReduceOp.SUM).gradient(y, [x])
        x.assign_sub(gradient)
        sdp.broadcast_variables([x], root_rank=1)
        return x * 1

    assert step() == [2 - 6]
    with tf.Graph().as_default():
        y = tf.Variable(1.0 + rank)
        op = sdp.DistributedOptimizer(v1.train.GradientDescentOptimizer(1)).minimize(y * rank)
        from_0, hooks = sdp.broadcast_global_variables(0), [sdp.BroadcastGlobalVariablesHook(1)]
        with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
            session.run(op), session.run(from_0)
            assert session.run(y) == 1.5


@on_ranks("tf_keras_job")
def test_the_optimizer_has_buckets_of_the_size_given(rank):
    optimizer = sdp_keras.DistributedOptimizer(sgd(), bucket_cap_mb=70 / 2**20)
    with counting_reductions() as counts:
        broadcast = sdp_keras.callbacks.BroadcastGlobalVariablesCallback(0)
        model = fit_on_ranks(small_model(rank), optimizer, [broadcast])
    assert sorted(counts) == [18] * 6 + [32] * 6
    assert_replicas_equal(model, fit_alone(small_model(), sgd()))


def test_what_the_original_refuses():
    for kind, cause, call in [
        (ValueError, "AVERAGE", lambda: sdp.oob_allreduce(1, op=sdp.ReduceOp.SUM)),
        (ValueError, "AVERAGE", lambda: sdp.DistributedOptimizer(None, op=sdp.ReduceOp.SUM)),
        (ValueError, "bucket_cap_mb", lambda: sdp.DistributedOptimizer(None, bucket_cap_mb=0)),
        (ValueError, "param_index", lambda: sdp.allreduce(1, 2, 2)),
        (NotImplementedError, "device_dense", lambda: sdp.DistributedGradientTape(None, "/CPU:0")),
    ]:
        with pytest.raises(kind, match=cause):
            call()


def path_of(example):
    return ROOT / f"examples/fashion_mnist_{example}.py"


@pytest.mark.quick_only("smdistributed")
@EXAMPLES
@on_ranks("tf_pair")
def test_an_example_matches_one_process_on_the_joined_batch(rank, example):
    with shared_directory() as directory:
        path = directory / "model.keras"
        arguments = "--epochs=1", "--limit=96", "--batch-size=8", "--lr=0.0005", f"--save={path}"
        with mock.patch.object(sdp, "init"):  # The job is running.
            printed = run_example(path_of(example), *arguments)
        if rank == 1:
            assert printed == []
            return
        trained = keras.models.load_model(path)
    keras.utils.set_random_seed(0)
    model = runpy.run_path(str(path_of(example)))["make_model"]()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.0005), loss, metrics=["accuracy"])
    images, labels, *testing = (array[:96] for array in load_fashion_mnist())
    model.fit(images, labels, 16, shuffle=False, verbose=0)
    assert_same_arrays(trained.get_weights(), model.get_weights(), 2e-5)
    accuracy = model.evaluate(*testing, verbose=0)[1]
    assert printed[-1].endswith(f"test accuracy {accuracy:.4f}")


@pytest.mark.full
@EXAMPLES
def test_an_example_trains_in_full(example):
    output = succeed(sys.executable, path_of(example), ranks=2, timeout=1200)
    assert float(output.split()[-1]) > 0.88
