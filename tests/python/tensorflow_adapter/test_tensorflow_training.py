"""Tapes, v1 optimizers and SyncBatchNormalization, against one process on the joined batch."""

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf

from adapter_support import counting_reductions, process_set_of, shared_directory, small_buckets
from jobs import on_ranks
from tensorflow_support import assert_close, compiled, draw, eager_and_traced, of_all, v1

SHAPES = [(3, 8), (8, 2), (6, 3), (2,)]  # The third is an embedding, and the last is unused.


def weights():
    return [tf.Variable(draw(0, *shape, seed=i) / 6) for i, shape in enumerate(SHAPES)]


def loss_of(variables, rank, step=0):
    first, second, table, _ = variables
    x = draw(rank, 2, 3, seed=step) + tf.gather(table, [rank, 5])
    return tf.reduce_mean(tf.square(tf.tanh(x @ first / 9) @ second - 1))


def dense(gradients):
    return [None if g is None else tf.convert_to_tensor(g).numpy() for g in gradients]


def expected_gradients(ranks, divisor):
    variables = weights()
    with tf.GradientTape() as tape:
        loss = sum(loss_of(variables, rank) for rank in ranks) / divisor
    return dense(tape.gradient(loss, variables))[:3]


@eager_and_traced
@on_ranks("tf_trio")
def test_a_tape_gives_the_gradient_of_the_joined_batch(rank, mode):
    variables = weights()
    cases = [
        ({}, 3, 1e-12),
        ({"op": hvd.Sum, "sparse_as_dense": True, "groups": 2}, 1, 1e-12),
        ({"gradient_predivide_factor": 2.0, "groups": [variables[:2]]}, 3, 1e-12),
        ({"compression": hvd.Compression.fp16, "device_dense": "/CPU:0"}, 3, 2e-3),
    ]
    for number, (options, divisor, tolerance) in enumerate(cases):

        def step(before=number % 2, options=options):
            tape = tf.GradientTape()
            with hvd.DistributedGradientTape(tape, **options) if before else tape as recording:
                loss = loss_of(variables, rank)
            if not before:
                recording = hvd.DistributedGradientTape(tape, **options)
            assert isinstance(recording, tf.GradientTape)
            return recording.gradient(loss, tuple(variables), use_generic_names=before)

        with small_buckets():
            *gradients, unused = compiled(mode, step)()
        assert unused is None
        assert isinstance(gradients[2], tf.IndexedSlices) != ("sparse_as_dense" in options)
        assert_close(dense(gradients), expected_gradients(range(3), divisor), tolerance)


@eager_and_traced
@on_ranks("tf_trio")
def test_local_variables_and_process_sets(rank, mode):
    variables = weights()

    def step(**options):
        with tf.GradientTape() as tape:
            loss = loss_of(variables, rank)
        tape = hvd.DistributedGradientTape(tape, **options)
        tape.register_local_source(variables[1]), tape.register_local_source(variables[2])
        local, shared = tape.get_local_and_global_gradients(loss, variables[:3])
        assert [id(pair[0]) for pair in shared + local] == list(map(id, variables[:3]))
        return [pair[1] for pair in shared + local]

    scaled = expected_gradients([rank], 3)
    assert_close(dense(compiled(mode, step)()), expected_gradients(range(3), 3)[:1] + scaled[1:])
    with process_set_of([1, 2]) as last:
        got = compiled(mode, lambda: step(process_set=last, scale_local_gradients=False))()
    ranks = [1, 2] if rank else [0]
    expected = expected_gradients(ranks, len(ranks))[:1] + expected_gradients([rank], 1)[1:]
    assert_close(dense(got), expected)


@on_ranks("tf_pair")
def test_a_tape_keeps_its_other_uses(rank):
    x = tf.Variable([1.0 + rank, 2.0])
    with hvd.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
        y = x * x
    assert_close(tape.gradient(y, x), np.array([3, 4]))
    assert_close(tape.gradient(y, {"x": x}, tf.constant([1.0, 0.0]))["x"], np.array([3, 0]))
    assert_close(tape.jacobian(y, x, experimental_use_pfor=False), np.diag([2 + 2 * rank, 4]))
    zeros = tape.gradient(y, [tf.Variable(1.0)], unconnected_gradients="zero")
    assert_close(zeros, [0.0])
    for options, cause in [
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "not supported with an op"),
        ({"groups": 0}, "positive integer"),
        ({"groups": [[x], [x]]}, "only once"),
        ({"local_layers": [x]}, "Keras layer"),
    ]:
        with pytest.raises(ValueError, match=cause):
            hvd.PartialDistributedGradientTape(tf.GradientTape(), **options)


@on_ranks("tf_keras_job")
def test_a_partial_tape_leaves_its_layers_alone(rank):
    own, shared = (tf.keras.layers.Dense(1, use_bias=False) for _ in range(2))
    with tf.GradientTape() as tape:
        loss = own(tf.constant([[2.0 + rank]])) + shared(tf.constant([[2.0 + rank]]))
    tape = hvd.PartialDistributedGradientTape(tape, local_layers=own)
    got = tape.gradient(loss, own.trainable_weights + shared.trainable_weights)
    assert [float(each[0, 0]) for each in got] == [1 + rank / 2, 2.5]


def train_in_session(make_step, steps):
    with tf.Graph().as_default():
        variables, counter = weights(), v1.train.create_global_step()
        op = make_step(variables, counter)
        with v1.train.MonitoredTrainingSession() as session:
            for _ in range(steps):
                session.run(op)
            return session.run([variables, counter])


def momentum():
    return v1.train.MomentumOptimizer(0.1, 0.9)


@pytest.mark.parametrize("route", ["minimize", "clipped", "applied", "by hand"])
@on_ranks("tf_pair")
def test_a_v1_optimizer_reduces_once(rank, route):
    def make_step(optimizer, ranks):
        def make(variables, counter):
            loss, used = sum(loss_of(variables, rank) for rank in ranks), variables[:3]
            if route == "minimize":
                return optimizer.minimize(loss, counter)
            if route == "clipped":
                gradients = [pair[0] for pair in optimizer.compute_gradients(loss, used)]
                gradients, _ = tf.clip_by_global_norm(gradients, 0.5)
            else:
                gradients = tf.gradients(loss, used)
            if route == "by hand" and len(ranks) == 1:
                gradients = [hvd.allreduce(each, op=hvd.Sum) for each in gradients]
            return optimizer.apply_gradients(zip(gradients, used), counter)

        return make

    op = hvd.Average if route == "by hand" else hvd.Sum
    wrapped = hvd.DistributedOptimizer(momentum(), op=op)
    with counting_reductions() as counts:
        got = train_in_session(make_step(wrapped, [rank]), 3)
    assert_close(got, train_in_session(make_step(momentum(), [0, 1]), 3))
    assert sum(counts) == (0 if route == "by hand" else 3 * (24 + 16))
    assert wrapped.get_slot_names() == wrapped._optimizer.get_slot_names() == ["momentum"]


@on_ranks("tf_pair")
def test_a_v1_optimizer_adds_up_passes(rank):
    def ours(variables, counter):
        options = {"average_aggregated_gradients": True, "sparse_as_dense": True}
        optimizer = hvd.DistributedOptimizer(momentum(), backward_passes_per_step=3, **options)
        optimizer.register_local_var(variables[1])
        return optimizer.minimize(
            loss_of(variables, rank) * tf.cast(counter % 3, "float64"), counter
        )

    def theirs(variables, counter):
        losses = [loss_of(variables, each) for each in (0, 1)]
        gradients = tf.gradients(sum(losses) / 2, variables[:3])
        gradients[1] = tf.gradients(losses[rank] / 2, variables[1])[0]
        gradients = tf.tuple(list(map(tf.convert_to_tensor, gradients)))  # All reads come first.
        return momentum().apply_gradients(zip(gradients, variables))

    with counting_reductions() as counts:
        got, calls = train_in_session(ours, 5)
    assert (calls, counts) == (5, [24 + 18])
    assert_close(got, train_in_session(theirs, 1)[0])
    with pytest.raises(ValueError, match="needs a v1 graph"):
        hvd.DistributedOptimizer(momentum(), backward_passes_per_step=2)


@pytest.mark.parametrize("mode", ["eager", "function"])
@on_ranks("tf_pair")
def test_a_v1_optimizer_combines_steps_with_adasum(rank, mode):
    x = tf.Variable(np.ones(4))
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.5), op=hvd.Adasum)

    def step():
        optimizer.minimize(lambda: x * draw(rank, 4), var_list=[x])

    compiled(mode, step)()
    a, b = -of_all(4) / 2
    assert_close(x, 1 + (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b)


@eager_and_traced
@on_ranks("tf_keras_job")
def test_batch_normalization_of_the_joined_batch(rank, mode):
    def run(layer, x, scale):
        x = tf.constant(x, tf.float32)
        layer.build(x.shape)

        def step():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, training=True)
                loss = tf.reduce_sum(y * scale.astype("float32"))
            return y, tape.gradient(loss, x)

        return *compiled(mode, step)(), *layer.get_weights(), layer(x, training=False)

    whole, scales = (of_all(2, 3, 3, 4, seed=seed) + 20 * (1 - seed) for seed in (0, 1))
    got = run(hvd.SyncBatchNormalization(momentum=0.5), whole[rank], scales[rank])
    # Keras 2's fused kernel would keep an unbiased variance.
    unfused = {} if hasattr(tf.keras, "ops") else {"fused": False}
    plain = tf.keras.layers.BatchNormalization(momentum=0.5, **unfused)
    y, gradient, *state, inferred = run(plain, np.concatenate(whole), np.concatenate(scales))
    mine = slice(2 * rank, 2 * rank + 2)
    assert_close(got, (y[mine], gradient[mine], *state, inferred[mine]), 2e-4)


@on_ranks("tf_keras_job")
def test_a_model_with_batch_normalization_is_saved_and_exported(rank):
    for fused in True, None:
        with pytest.raises(ValueError, match="fused"):
            hvd.SyncBatchNormalization(fused=fused)
    model = tf.keras.Sequential([tf.keras.Input([2]), hvd.SyncBatchNormalization(epsilon=3.0)])
    x = tf.constant([[2.0, 4.0]])
    with shared_directory() as directory:
        model.save(directory / f"{rank}.keras")
        loaded = tf.keras.models.load_model(directory / f"{rank}.keras")
        assert type(loaded.layers[0]) is hvd.SyncBatchNormalization
        if hasattr(tf.keras, "ops"):
            model.export(directory / f"saved{rank}", verbose=False)
        else:
            model.save(directory / f"saved{rank}")  # It traces training too.
        exported = tf.saved_model.load(str(directory / f"saved{rank}"))
        assert_close([loaded(x), getattr(exported, "serve", exported)(x)], [x / 2, x / 2], 1e-6)
