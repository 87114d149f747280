"""What the tests of Keras share. Ranks get the kind of Keras that their job started with."""

import horovod.tensorflow.keras as hvd
import numpy as np

from ringfuse.keras._framework import keras

IS_KERAS_3 = hasattr(keras, "ops")
ON_JAX = keras.backend.backend() == "jax"
ROWS, BATCH = 12, 2  # On each rank.


def to_numpy(tensor):
    return keras.ops.convert_to_numpy(tensor) if IS_KERAS_3 else np.asarray(tensor)


def rate_of(model):
    if ON_JAX:
        model.jax_state_sync()  # `fit` holds the values.
    return float(to_numpy(model.optimizer.learning_rate))


def state_of(optimizer):
    variables = optimizer.variables
    return list(map(to_numpy, variables() if callable(variables) else variables))


def small_model(seed=0, kind=None):
    inputs = keras.Input([3])
    outputs = keras.layers.Dense(2)(keras.layers.Dense(8, activation="tanh")(inputs))
    model = (kind or keras.Model)(inputs, outputs)
    random = np.random.default_rng(seed)
    model.set_weights([random.uniform(-1, 1, each.shape) for each in model.get_weights()])
    return model


def joined_data():
    random = np.random.default_rng(7)
    return [random.uniform(-1, 1, (ROWS * hvd.size(), n)).astype("float32") for n in (3, 2)]


def own_data():
    return [array[hvd.rank() :: hvd.size()] for array in joined_data()]


def fit(model, optimizer, data, batch_size, callbacks=(), epochs=1, **options):
    if optimizer is not None:
        model.compile(optimizer=optimizer, loss="mse", **options)
    model.fit(*data, batch_size, epochs, verbose=0, callbacks=list(callbacks), shuffle=False)
    return model


def fit_on_ranks(model, optimizer, *arguments, **options):
    return fit(model, optimizer, own_data(), BATCH, *arguments, **options)


def fit_alone(model, optimizer, *arguments, passes=1, **options):
    """The oracle: a plain optimizer, on the batches of all ranks."""
    hvd.allow_local_gradients(model)
    return fit(model, optimizer, joined_data(), passes * BATCH * hvd.size(), *arguments, **options)


def assert_same_arrays(got, expected, tolerance=2e-6):
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


def assert_replicas_equal(model, expected, tolerance=2e-6):
    for theirs in hvd.allgather_object(model.get_weights()):
        assert_same_arrays(model.get_weights(), theirs, 0)
    assert_same_arrays(model.get_weights(), expected.get_weights(), tolerance)


def sgd(**options):
    return keras.optimizers.SGD(0.1, momentum=0.9, **options)
