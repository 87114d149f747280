"""int8 gradients between two hosts, in TensorFlow's tape and in Keras."""

import os
from unittest import mock

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf

from jobs import on_ranks
from keras_support import keras

INPUTS = np.sin(np.arange(3 * 500, dtype="f4")).reshape(3, 500)


def choosing(by_variable):
    """The context and the arguments that ask for int8."""
    variables = {"RINGFUSE_COMPRESSION": "int8"} if by_variable else {}
    arguments = {} if by_variable else {"compression": hvd.Compression.int8}
    return mock.patch.dict(os.environ, variables), arguments


def assert_quantized(average):
    assert 1e-4 < np.abs(average - INPUTS.mean(0)).max() < 2 / 127
    assert np.array_equal(average, hvd.broadcast(average, 0))


@pytest.mark.parametrize("by_variable", [False, True])
@on_ranks("tf_trio")
def test_a_tape_quantizes_its_gradients_and_no_other_sum(rank, by_variable):
    weights, (context, arguments) = tf.Variable(tf.zeros(500)), choosing(by_variable)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights * INPUTS[rank])
        gradient = hvd.DistributedGradientTape(tape, **arguments).gradient(loss, weights)
        return gradient, hvd.allreduce(tf.constant(INPUTS[rank]))

    with context:
        for gradient, other in step(), tf.function(step)():
            assert_quantized(gradient.numpy())
            np.testing.assert_allclose(other, INPUTS.mean(0), atol=1e-6)


@on_ranks("tf_trio")
def test_in_a_graph_a_small_gradient_keeps_its_scale_beside_a_large_one(rank):
    sizes, weights = (1e3, 1e-3), [tf.Variable(tf.zeros(10)) for _ in range(2)]

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = sum(size * tf.reduce_sum(each) for size, each in zip(sizes, weights))
        tape = hvd.DistributedGradientTape(tape, compression=hvd.Compression.int8)
        return tape.gradient(loss, weights)

    for size, gradient in zip(sizes, step()):
        np.testing.assert_allclose(gradient, size, rtol=0.02)


@pytest.mark.parametrize("by_variable", [False, True])
@on_ranks("tf_trio")
def test_fit_steps_on_quantized_gradients(rank, by_variable):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model, (context, arguments) = keras.Sequential([layer]), choosing(by_variable)
    with context:
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), **arguments)
        model.compile(optimizer, lambda _, predicted: -predicted)
        model.fit(INPUTS[rank, None], np.zeros(1), verbose=0)
    assert_quantized(model.get_weights()[0][:, 0])
