"""What the tests of `horovod.tensorflow` share."""

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf

v1 = tf.compat.v1
in_each_mode = pytest.mark.parametrize("mode", ["eager", "function", "session"])
eager_and_traced = pytest.mark.parametrize("mode", ["eager", "function"])


def evaluate(mode, build):
    """What `build()` gives, as arrays: eagerly, in a `tf.function`, or in a v1 session."""
    if mode == "session":
        with tf.Graph().as_default(), v1.Session() as session:
            return session.run(build())
    return tf.nest.map_structure(np.asarray, compiled(mode, build)())


def compiled(mode, function):
    return tf.function(function) if mode == "function" else function


def draw(rank, *shape, seed=0, dtype="float64"):
    return np.random.default_rng([seed, rank]).uniform(1, 6, shape).astype(dtype)


def of_all(*shape, ranks=None, **options):
    return np.stack([draw(rank, *shape, **options) for rank in ranks or range(hvd.size())])


def gradient_of(function, value, weights):
    """Of `sum(weights(y) * y)`, where y is `function(value)`."""
    x = tf.constant(value)
    if not tf.executing_eagerly() and not tf.inside_function():
        y = function(x)
        return tf.gradients(tf.reduce_sum(y * weights), x)[0]
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(function(x) * weights)
    return tape.gradient(loss, x)


def assert_close(got, expected, tolerance=1e-12):
    got, expected = tf.nest.flatten(got), tf.nest.flatten(expected)
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(np.asarray(ours), theirs, tolerance, tolerance)
