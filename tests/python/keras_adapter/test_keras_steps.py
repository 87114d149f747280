"""Training steps that a script writes itself, on TensorFlow: each gradient counts exactly once."""

import functools
from unittest import mock

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from adapter_support import counting_reductions
from jobs import on_ranks
from keras_support import (
    BATCH,
    assert_replicas_equal,
    assert_same_arrays,
    fit,
    fit_alone,
    fit_on_ranks,
    joined_data,
    keras,
    own_data,
    sgd,
    small_model,
)
from tensorflow_support import compiled, eager_and_traced

WEIGHTS, STEPS = 3 * 8 + 8 + 8 * 2 + 2, 6


def gradients_of(model, x, y, wrap_tape=lambda tape: tape):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(model(x) - y)) / 20
    return wrap_tape(tape).gradient(loss, model.trainable_variables)


def summing(tape):
    return hvd.DistributedGradientTape(tape, op=hvd.Sum)


def clipped(gradients):
    return tf.clip_by_global_norm(gradients, 0.3)[0]


def with_step(wrap_tape=lambda tape: tape, change=list):
    class Model(keras.Model):
        def train_step(self, data):
            gradients = change(gradients_of(self, *data, wrap_tape))
            self.optimizer.apply_gradients(zip(gradients, self.trainable_variables))
            return {}

    return small_model(kind=Model)


@pytest.mark.parametrize("wrapped", ["optimizer", "tape", "both", "both, with clipping"])
@pytest.mark.parametrize("eagerly", [False, True], ids=["traced", "eager"])
@on_ranks("tf_keras_job")
def test_a_custom_train_step_reduces_once(rank, wrapped, eagerly):
    change = clipped if "clipping" in wrapped else list
    model = with_step(change=change) if wrapped == "optimizer" else with_step(summing, change)
    op = hvd.Sum if wrapped == "optimizer" else hvd.Average
    optimizer = sgd() if wrapped == "tape" else hvd.DistributedOptimizer(sgd(), op=op)
    with counting_reductions() as counts:
        fit_on_ranks(model, optimizer, run_eagerly=eagerly)
    assert_replicas_equal(model, fit_alone(with_step(change=change), sgd()))
    # Eager tensors keep no history, so changed gradients are averaged to be sure.
    assert counts == [WEIGHTS] * STEPS * (2 if eagerly and "both, with" in wrapped else 1)


def loop(model, data, batch_size, compute, apply):
    for start in range(0, len(data[0]), batch_size):
        apply(compute(*(tf.constant(array[start : start + batch_size]) for array in data)))
    return model


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("modes", ["function eager", "eager function", "function function"])
@on_ranks("tf_pair")
def test_gradients_may_cross_from_one_function_to_another(rank, modes, op):
    model, optimizer = small_model(), hvd.DistributedOptimizer(sgd(), op=op)
    wrap = summing if op == hvd.Average else lambda tape: tape
    compute = compiled(modes.split()[0], lambda x, y: gradients_of(model, x, y, wrap))
    apply = compiled(modes.split()[1], lambda g: optimizer.apply(g, model.trainable_variables))
    loop(model, own_data(), BATCH, compute, apply)
    assert_replicas_equal(model, fit_alone(with_step(), sgd()))


@on_ranks("tf_keras_job")
def test_a_tape_that_was_used_before_does_not_excuse_fit(rank):
    model = with_step()
    gradients_of(model, *own_data(), summing)
    tf.function(lambda: gradients_of(model, *own_data(), summing))()
    fit_on_ranks(model, hvd.DistributedOptimizer(sgd()))
    halved = keras.optimizers.SGD(0.05, momentum=0.9)
    assert_replicas_equal(model, fit_alone(with_step(), halved))


@eager_and_traced
@on_ranks("tf_keras_job")
def test_a_tapes_local_variables_stay_local_and_passes_add_up(rank, mode):
    def train(optimizer):
        def partial(tape):
            return hvd.PartialDistributedGradientTape(tape, local_layers=model.layers[-1])

        def step(x, y):
            gradients = [2 * each for each in gradients_of(model, x, y, partial)]
            optimizer.apply_gradients(zip(gradients, model.trainable_variables))

        model = small_model()
        return loop(model, own_data(), BATCH, compiled(mode, step), lambda _: None).get_weights()

    assert_same_arrays(train(hvd.DistributedOptimizer(sgd())), train(sgd()))
    passes = hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2)
    model = fit_on_ranks(with_step(summing), passes, run_eagerly=mode == "eager")
    assert_replicas_equal(model, fit_alone(with_step(), sgd(), passes=2))


def slope(variable, rank, wrap_tape=lambda tape: tape):
    with tf.GradientTape() as tape:
        loss = variable * (rank + 1.0)
    return wrap_tape(tape).gradient(loss, [variable])[0]


@on_ranks("tf_pair")
def test_what_a_graph_shows_of_a_gradients_past(rank):
    def moved(op, gradient_of):
        x, other = tf.Variable([0.0]), tf.Variable([0.0])
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=op)
        tf.function(lambda: optimizer.apply([gradient_of(x, other)], [x]))()
        return -x.numpy().item()

    def by_hand(x):
        return hvd.allreduce(slope(x, rank), op=hvd.Sum)

    def averaged(x):
        return slope(x, rank, hvd.DistributedGradientTape)

    assert moved(hvd.Average, lambda x, other: slope(other, rank, summing)) == 3
    assert moved(hvd.Average, lambda x, _: tf.clip_by_norm(by_hand(x), 9.0)) == 3
    assert moved(hvd.Average, lambda x, _: averaged(x) + tf.fill([1], rank + 1.0)) == 3
    assert moved(hvd.Average, lambda x, _: averaged(x) + tf.function(slope)(x, rank)) == 3
    assert moved(hvd.Sum, lambda x, _: tf.fill([1], rank + 1.0) * hvd.allreduce(1.0)) == 3
    assert moved(hvd.Average, lambda x, _: averaged(x) + slope(x, rank)) == 3
    assert moved(hvd.Average, lambda x, _: slope(x, rank) + averaged(x)) == 3


@eager_and_traced
@on_ranks("tf_keras_job")
def test_with_sum_two_routes_are_refused_and_nothing_is_applied(rank, mode):
    def fresh():
        x = tf.Variable([0.0, 0.0], name="x")
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
        return x, compiled(mode, lambda gradient: optimizer.apply_gradients([(gradient, x)]))

    def by_hand(x):
        return hvd.allreduce(slope(x, rank), op=hvd.Sum)

    def flattened(x):
        return hvd.allreduce(tf.concat([slope(x, rank), [7.0]], 0), op=hvd.Sum)[:2]

    twice = pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="would count twice")
    for gradient_of in (
        lambda x: slope(x, rank, summing),
        lambda x: slope(x, rank, summing) + slope(x, rank),
        by_hand,
        lambda x: by_hand(x) / 2,
        lambda x: by_hand(x) + rank,
        flattened,
    ):
        for outer in "eager", mode:
            x, apply = fresh()
            with twice:
                compiled(outer, lambda g=gradient_of, x=x, apply=apply: apply(g(x)))()
            assert x.numpy().tolist() == [0, 0]
    x, apply = fresh()
    hvd.allreduce(tf.ones([9]))  # A metric is no gradient.
    apply(slope(x, rank))
    apply(tf.ones([2]))  # Nor is a gradient a sum because all ranks have it.
    assert x.numpy().tolist() == [-5, -5]
    with twice:
        slope(x, rank, summing)  # The function that applies has been traced already.


@on_ranks("tf_pair")
def test_with_sum_one_gradient_may_be_the_same_on_all_ranks_beside_a_metric(rank):
    x, bias = tf.Variable([0.0]), tf.Variable([0.0])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    hvd.allreduce(tf.ones([1]))
    optimizer.apply([slope(x, rank), slope(bias, 0)], [x, bias])
    assert [x.numpy(), bias.numpy()] == [-3, -2]


@on_ranks("tf_keras_pair")
def test_with_sum_a_local_term_cannot_be_added_to_what_compute_gradients_gave(rank):
    x, optimizer = tf.Variable(1.0), hvd.DistributedOptimizer(sgd(), op=hvd.Sum)
    [(total, _)] = optimizer.compute_gradients(lambda: x * (rank + 1), [x])
    with pytest.raises(ValueError, match="neither a sum nor a rank's own"):
        optimizer.apply_gradients([(total + slope(x, rank), x)])


@on_ranks("tf_pair")
def test_a_second_average_changes_nothing_while_a_rank_has_joined(rank):
    x, optimizer = tf.Variable([0.0]), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    if rank == 1:
        optimizer.apply([slope(x, rank, hvd.DistributedGradientTape) * 1], [x])
        assert x.numpy() == -1
    hvd.join()


@on_ranks("tf_pair")
def test_a_gradient_whose_past_cannot_be_known_is_refused(rank):
    x = tf.Variable([0.0])

    def keeping_local(tape):
        tape = hvd.DistributedGradientTape(tape)
        tape.register_local_source(x)
        return tape

    earlier = tf.function(lambda: slope(x, rank, keeping_local))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    with pytest.raises(ValueError, match="cannot tell whether"):
        optimizer.apply([earlier()], [x])
    optimizer.register_local_var(x)
    optimizer.apply([earlier()], [x])
    assert x.numpy() == -(rank + 1) / 2


@on_ranks("tf_pair")
def test_ranks_may_apply_two_optimizers_in_either_order(rank):
    parts = [(tf.Variable(0.0, name=name), hvd.DistributedOptimizer(sgd())) for name in "ab"]

    @tf.function
    def step():
        for index in [(0, 1), (1, 0)][rank]:
            variable, optimizer = parts[index]
            optimizer.apply([tf.constant(10.0 * index + 20 * rank)], [variable])

    step()
    assert [float(variable) for variable, _ in parts] == pytest.approx([-1, -2])


@on_ranks("tf_keras_job")
def test_a_model_that_is_never_called_is_broadcast(rank):
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.part, self.own_optimizer = small_model(rank), hvd.DistributedOptimizer(sgd())

        def train_step(self, data):
            gradients = gradients_of(self.part, *data)
            self.own_optimizer.apply_gradients(zip(gradients, self.part.trainable_variables))
            return {}

    broadcast = hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0)
    model = fit_on_ranks(Pair(), "sgd", [broadcast])
    halved = keras.optimizers.SGD(0.05, momentum=0.9)
    assert_replicas_equal(model.part, fit_alone(with_step(), halved))


@on_ranks("tf_keras_job")
def test_an_embedding_stays_sparse_unless_passes_add_up(rank):
    def embedding():
        table = keras.layers.Embedding(9, 2, embeddings_initializer="ones")
        return keras.Sequential([keras.Input([], dtype="int32"), table])

    rows, targets = np.arange(24) * 5 % 7, joined_data()[1]
    mine = rows[rank::2], targets[rank::2]
    with counting_reductions() as counts:
        model = fit(embedding(), hvd.DistributedOptimizer(sgd()), mine, BATCH)
    assert counts == []
    assert_replicas_equal(model, fit(embedding(), sgd(), (rows, targets), 2 * BATCH))
    with pytest.raises(ValueError, match="sparse_as_dense"):
        fit(embedding(), hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2), mine, BATCH)


@on_ranks("tf_keras_pair")
def test_keras_2_reduces_in_compute_gradients(rank):
    x = tf.Variable(1.0)
    for family, method in (keras.optimizers, "compute"), (keras.optimizers.legacy, "_compute"):
        optimizer = hvd_keras.DistributedOptimizer(family.SGD(1.0), op=hvd.Sum)
        pairs = getattr(optimizer, f"{method}_gradients")(lambda: x * (rank + 1), [x])
        assert float(pairs[0][0]) == 3
        optimizer.apply_gradients([(pairs[0][0] * 2, x)])
    assert float(x) == 1 - 2 * 6


@on_ranks("tf_keras_pair")
def test_keras_2_trains_in_a_v1_graph(rank):
    def warmup():
        return hvd_keras.callbacks.LearningRateWarmupCallback(0.1, 1)

    def legacy():
        return keras.optimizers.legacy.SGD(0.1, momentum=0.9)

    expected = fit_alone(small_model(1), legacy(), [warmup()]).get_weights()
    with tf.Graph().as_default(), tf.compat.v1.Session():
        assert hvd_keras.allreduce(np.float32(rank)) == 0.5
        model = small_model(rank)
        hvd_keras.broadcast_global_variables(1)
        callbacks = hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0), warmup()
        weights = fit_on_ranks(
            model, hvd_keras.DistributedOptimizer(legacy()), callbacks
        ).get_weights()
    assert_same_arrays(weights, expected)


def kernels_of(function):
    """The ops that TensorFlow's executor runs, once it has optimized the graphs."""
    context.enable_run_metadata()
    try:
        function()
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    return [node.op for each in graphs for part in each.partition_graphs for node in part.node]


@pytest.mark.parametrize("route", ["compile", "wrapped later", "own step"])
@on_ranks("tf_keras_job")
def test_xla_compiles_the_passes_and_the_update(rank, route):
    model = with_step(summing) if route == "own step" else small_model()
    optimizer = hvd.DistributedOptimizer(sgd()) if route == "compile" else sgd()
    model.compile(optimizer, "mse", jit_compile=True)
    if route == "wrapped later":
        hvd.DistributedOptimizer(model.optimizer)
    kernels = kernels_of(lambda: fit_on_ranks(model, None))
    assert {"_XlaRun", "EagerPyFunc"} <= set(kernels)
    assert not [kernel for kernel in kernels if "MatMul" in kernel or "Conv2D" in kernel]
    alone = with_step(lambda tape: tape) if route == "own step" else small_model()
    assert_replicas_equal(model, fit_alone(alone, sgd()))
    model.compile(sgd(), "mse", jit_compile=False)
    assert "_XlaRun" not in kernels_of(lambda: model.predict(own_data()[0], verbose=0))


def residual_model(blocks):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    x = inputs = keras.Input((4, 4, 2))
    for _ in range(blocks):
        x = x + layers.BatchNormalization()(layers.Conv2D(2, 3, padding="same")(x))
        x = layers.Dense(2, activation="gelu")(layers.Activation("swish")(x))
    return keras.Model(inputs, layers.Dense(1)(layers.Flatten()(x)))


@pytest.mark.alternate
@pytest.mark.full
@on_ranks("tf_pair")
def test_a_deeper_model_is_compiled_in_no_more_parts(rank):
    batch = np.random.default_rng(0).random((4, 4, 4, 2), "f4"), np.ones((4, 1), "f4")
    counts = []
    for blocks in 1, 3:
        model, alone = residual_model(blocks), residual_model(blocks)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse", jit_compile=True)
        counts.append(kernels_of(functools.partial(model.train_on_batch, *batch)).count("_XlaRun"))
    assert 0 < counts[0] == counts[1], counts
    alone.compile(keras.optimizers.SGD(), "mse", jit_compile=False)
    alone.train_on_batch(*batch)
    for got, expected in zip(model.get_weights(), alone.get_weights()):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@on_ranks("tf_pair")
def test_xla_is_on_where_keras_would_choose_it(rank):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    model = small_model()
    with mock.patch.object(tf.config, "list_physical_devices", return_value=[gpu]):
        model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    assert "_XlaRun" in kernels_of(lambda: fit_on_ranks(model, None))
