"""Keras's `DistributedOptimizer`, against one process on the joined batch."""

import contextlib
import runpy
from unittest import mock

import horovod.keras
import horovod.tensorflow.keras as hvd
import numpy as np
import pytest

from adapter_support import counting_reductions, process_set_of, shared_directory, small_buckets
from jobs import ROOT, on_ranks
from keras_support import (
    BATCH,
    IS_KERAS_3,
    ON_JAX,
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
    state_of,
    to_numpy,
)
from ringfuse.cnn import load_fashion_mnist

WEIGHTS = 3 * 8 + 8 + 8 * 2 + 2


def optimizer_kinds():
    """Keras 2 has a second family, with other hooks."""
    legacy = [] if IS_KERAS_3 else [keras.optimizers.legacy]
    return [keras.optimizers, *legacy]


@pytest.mark.quick_only("tf_pair", "keras_torch_pair", "keras_jax_pair", "tf_keras_pair")
@on_ranks("keras_job")
def test_fit_equals_one_process_on_the_joined_batch(rank):
    for family in optimizer_kinds():
        for options in {}, {"steps_per_execution": 3}, {"run_eagerly": True}:
            adam = family.Adam(0.01, clipnorm=0.3)
            broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(1)
            with small_buckets(), counting_reductions() as counts:
                wrapped = hvd.DistributedOptimizer(adam)
                model = fit_on_ranks(small_model(rank), wrapped, [broadcast], **options)
            if not ON_JAX:  # There they bypass Python.
                assert (sum(counts), len(counts)) == (6 * WEIGHTS, 6 * (1 + (counts[0] < WEIGHTS)))
            assert_replicas_equal(model, fit_alone(small_model(1), adam))
            assert_same_arrays(state_of(wrapped), state_of(adam))


@pytest.mark.full
@on_ranks("keras_3_job")
def test_the_examples_cnn_trains_on_fashion_mnist_as_in_one_process(rank):
    """Under XLA, but on PyTorch."""
    make_model = runpy.run_path(str(ROOT / "examples/fashion_mnist_keras.py"))["make_model"]
    images, labels = (array[:640] for array in load_fashion_mnist()[:2])

    def train(optimizer, rows, batch_size):
        keras.utils.set_random_seed(0)
        model, loss = make_model(), keras.losses.SparseCategoricalCrossentropy(True)
        model.compile(optimizer, loss, jit_compile=keras.backend.backend() != "torch")
        model.fit(images[rows, ..., None], labels[rows], batch_size, shuffle=False, verbose=0)
        return model

    ours = train(hvd.DistributedOptimizer(keras.optimizers.SGD(0.05)), slice(rank, None, 2), 32)
    joined = train(keras.optimizers.SGD(0.05), slice(None), 64)
    assert_replicas_equal(ours, joined, 5e-4)  # Rounding can change which input wins a pooling.
    unreduced = train(keras.optimizers.SGD(0.05), slice(rank, None, 2), 32)
    near, far = (
        np.linalg.norm(
            np.concatenate(each.get_weights(), None) - np.concatenate(joined.get_weights(), None)
        )
        for each in (ours, unreduced)
    )
    assert near < far / 10


@on_ranks("keras_jax_pair")
def test_on_jax_a_step_that_was_traced_before_the_wrapping_is_not_reused(rank):
    model = fit_alone(small_model(), keras.optimizers.SGD(0.1))
    fit(model, None, [array[:BATCH] for array in joined_data()], BATCH)
    kept = model.train_function
    hvd.DistributedOptimizer(model.optimizer)
    assert fit_on_ranks(model, None).train_function is not kept
    assert_replicas_equal(model, model)


@on_ranks("keras_job")
def test_sums_compression_and_process_sets(rank):
    summing = horovod.keras.DistributedOptimizer(
        sgd(), None, "", "", hvd.Compression.fp16, False, 1.0, hvd.Sum, 0, 2
    )
    twice = keras.optimizers.SGD(0.2, momentum=0.9)
    assert_replicas_equal(
        fit_on_ranks(small_model(), summing), fit_alone(small_model(), twice), 3e-3
    )
    with process_set_of([1]) as alone:
        model = fit_on_ranks(small_model(), hvd.DistributedOptimizer(sgd(), process_set=alone))
    assert_same_arrays(model.get_weights(), fit_on_ranks(small_model(), sgd()).get_weights())


@on_ranks("keras_job")
def test_passes_add_up_before_a_reduction(rank):
    if ON_JAX:
        with pytest.raises(ValueError, match="give the optimizer gradient_accumulation_steps"):
            hvd.DistributedOptimizer(sgd(), backward_passes_per_step=3)
        return
    for family in optimizer_kinds():
        for average, rate in (True, 0.1), (False, 0.3):
            options = {"backward_passes_per_step": 3, "average_aggregated_gradients": average}
            wrapped = hvd.DistributedOptimizer(family.SGD(0.1, momentum=0.9), **options)
            with counting_reductions() as counts:
                model = fit_on_ranks(small_model(), wrapped)
            assert (counts, int(to_numpy(wrapped.iterations))) == ([WEIGHTS] * 2, 6)
            plain = family.SGD(rate, momentum=0.9)
            assert_replicas_equal(model, fit_alone(small_model(), plain, passes=3))


@on_ranks("keras_3_job")
def test_keras_may_add_up_passes_itself(rank):
    wrapped = hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2))
    expected = fit_alone(small_model(), sgd(), passes=2)
    assert_replicas_equal(fit_on_ranks(small_model(), wrapped), expected)
    with pytest.raises(ValueError, match="not both"):
        hvd.DistributedOptimizer(wrapped, backward_passes_per_step=2)
    with pytest.raises(ValueError, match="use_ema"):
        hvd.DistributedOptimizer(sgd(use_ema=True), backward_passes_per_step=2)
    clone = type(wrapped).from_config(wrapped.get_config())
    assert_replicas_equal(fit_on_ranks(small_model(), clone), expected)


@on_ranks("keras_job")
def test_local_layers_learn_from_their_own_rank(rank):
    def one_step(make_optimizer, data):
        model = small_model()
        start, rows = model.get_weights(), [array[:BATCH] for array in data]
        fit(model, make_optimizer(model), rows, BATCH)
        return [new - old for new, old in zip(model.get_weights(), start)]

    def partial(model):
        return horovod.keras.PartialDistributedOptimizer(sgd(), local_layers=[model.layers[-1]])

    got, own = one_step(partial, own_data()), one_step(lambda _: sgd(), own_data())
    everyone = hvd.allgather_object(own)
    averages = [np.mean([each[index] for each in everyone], 0) for index in (0, 1)]
    assert_same_arrays(got, [*averages, own[2] / 2, own[3] / 2])


@contextlib.contextmanager
def mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


@pytest.mark.parametrize("scaler", ["by compile", "outside", "inside", "with passes"])
@on_ranks("keras_job")
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank, scaler):
    def scaled(optimizer):
        return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=256)

    passes = 2 if scaler == "with passes" and not ON_JAX else 1
    make = {
        "outside": lambda: scaled(hvd.DistributedOptimizer(sgd())),
        "inside": lambda: hvd.DistributedOptimizer(scaled(sgd())),
    }.get(scaler, lambda: hvd.DistributedOptimizer(sgd(), backward_passes_per_step=passes))
    with mixed_float16():
        model = small_model()
    model.compile(optimizer=make(), loss="mse")
    x, y = (array[: passes * BATCH].copy() for array in own_data())
    y[:] = to_numpy(model(x)) + 0.01 * (rank + 1)

    def step(targets):
        before = model.get_weights()
        fit(model, None, (x, targets), BATCH)
        optimizer = model.optimizer
        scale = optimizer.dynamic_scale if IS_KERAS_3 else optimizer.loss_scale
        assert_replicas_equal(model, model)
        return any((a != b).any() for a, b in zip(before, model.get_weights())), to_numpy(scale)

    moved, scale = step(y)
    assert moved
    huge = y.copy()
    huge[0] = 6e4 if rank == 1 else huge[0]
    assert step(huge) == (False, scale / 2)
    assert step(y) == (True, scale / 2)


class Own(keras.optimizers.SGD):
    pass


@pytest.mark.parametrize("kind", ["plain", "scaled", "own"])
@on_ranks("keras_job")
def test_a_saved_model_loads_with_and_without_ringfuse(rank, kind):
    def make():
        inner = Own(0.1, momentum=0.9) if kind == "own" else keras.optimizers.Adam(0.01)
        return keras.mixed_precision.LossScaleOptimizer(inner) if kind == "scaled" else inner

    model = fit_on_ranks(small_model(), hvd.DistributedOptimizer(make()))
    with shared_directory() as directory:
        path = directory / f"{rank}.keras"
        model.save(path)
        assert b"horovod" not in path.read_bytes()
        assert b"ringfuse" not in path.read_bytes().lower()
        plain = keras.models.load_model(path, custom_objects={"Own": Own})
        ours = hvd.load_model(path, custom_optimizers=[Own])
    assert type(plain.optimizer) is type(make())
    for loaded in plain, ours:
        assert_same_arrays(state_of(loaded.optimizer), state_of(model.optimizer), 0)
    assert_replicas_equal(fit_on_ranks(ours, None), fit_alone(small_model(), make(), epochs=2))


class Decay(keras.optimizers.schedules.LearningRateSchedule):
    """It has no configuration, as is usual in scripts."""

    def __call__(self, step):
        return 0.05


@on_ranks("keras_job")
def test_the_wrapper_is_the_same_kind_with_the_same_settings(rank):
    for family in optimizer_kinds():
        original = family.Adam(Decay(), beta_1=0.5)
        wrapped = hvd.DistributedOptimizer(original)
        assert isinstance(wrapped, type(original))
        assert (type(wrapped).__name__, type(wrapped).__module__) == ("Adam", "horovod._keras")
        assert not hasattr(original, "register_local_var")
        assert_replicas_equal(
            fit_on_ranks(small_model(), wrapped), fit_alone(small_model(), original)
        )
        assert len(wrapped.variables) == len(wrapped.variables()) == len(state_of(original))

    def decaying():
        optimizer = keras.optimizers.AdamW(0.01, weight_decay=5.0)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    model, expected = (
        fit_alone(small_model(), decaying()),
        fit_alone(small_model(), decaying(), epochs=2),
    )
    fresh = fit_on_ranks(small_model(), hvd.DistributedOptimizer(decaying()), epochs=2)
    assert_replicas_equal(fresh, expected)
    assert_replicas_equal(fit_on_ranks(model, hvd.DistributedOptimizer(model.optimizer)), expected)


@on_ranks("keras_job")
def test_bad_arguments_are_named(rank):
    for optimizer, options, cause in [
        ("adam", {}, "expected a Keras optimizer, not str"),
        (keras.optimizers.Adam, {}, "not its class"),
        (sgd(), {"op": hvd.Adasum}, "only op=Average and op=Sum"),
        (sgd(), {"backward_passes_per_step": 0}, "must be positive"),
        (sgd(), {"groups": "all"}, "positive integer"),
    ]:
        with pytest.raises(ValueError, match=cause):
            hvd.DistributedOptimizer(optimizer, **options)
    unregistered = hvd.DistributedOptimizer(sgd(), process_set=hvd.ProcessSet([0]))
    with pytest.raises(ValueError, match="does not exist"):
        fit_on_ranks(small_model(), unregistered)
    with (
        mock.patch.object(keras.backend, "backend", return_value="numpy"),
        pytest.raises(NotImplementedError, match=r"numpy back end.*KERAS_BACKEND"),
    ):
        hvd.DistributedOptimizer(sgd())


@on_ranks("keras_job")
def test_collectives_take_plain_values(rank):
    for alias in hvd, horovod.keras:
        assert to_numpy(alias.allreduce(float(rank))) == 0.5
        scaled = alias.allreduce(np.float32([rank]), "sum", None, 2.0, 3.0, alias.Sum)
        assert to_numpy(scaled).tolist() == [6]
        assert to_numpy(alias.allgather([rank] * (rank + 1))).tolist() == [0, 1, 1]
        assert to_numpy(alias.broadcast(rank + 5, 1)) == 6
        assert to_numpy(alias.reducescatter([1.0 + rank, 4.0])).tolist() == [[1.5], [4]][rank]
        with pytest.raises(RuntimeError, match="v1 graph"):
            alias.broadcast_global_variables(0)


@on_ranks("keras_torch_pair")
def test_the_pytorch_back_end_takes_a_loop_of_ones_own(rank):
    model, (x, y) = small_model(), own_data()
    wrapped = hvd.DistributedOptimizer(sgd())
    wrapped.build(model.trainable_variables)
    for start in range(0, len(x), BATCH):
        model.zero_grad()
        keras.losses.MeanSquaredError()(
            y[start : start + BATCH], model(x[start : start + BATCH])
        ).backward()
        gradients = [variable.value.grad for variable in model.trainable_variables]
        own = [gradient.clone() for gradient in gradients]
        wrapped.apply(gradients)
        assert_same_arrays(gradients, own, 0)
    assert_replicas_equal(model, fit_alone(small_model(), sgd()))
