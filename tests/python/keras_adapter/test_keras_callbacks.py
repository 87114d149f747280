"""The callbacks of `horovod.tensorflow.keras` and `horovod.keras`."""

from unittest import mock

import horovod.keras.callbacks
import horovod.tensorflow.keras as hvd
import numpy as np
import pytest
from horovod.tensorflow.keras import callbacks

from adapter_support import shared_directory
from jobs import on_ranks
from keras_support import (
    BATCH,
    IS_KERAS_3,
    assert_replicas_equal,
    assert_same_arrays,
    fit,
    fit_alone,
    fit_on_ranks,
    keras,
    own_data,
    rate_of,
    sgd,
    small_model,
    state_of,
    to_numpy,
)


@on_ranks("keras_job")
def test_ranks_resume_from_a_checkpoint_that_only_the_root_has_read(rank):
    def adam():
        return hvd.DistributedOptimizer(keras.optimizers.Adam(0.01))

    model = fit_on_ranks(small_model(), adam())
    if rank == 1:
        model = small_model(5)
        model.compile(optimizer=adam(), loss="mse")
    fit_on_ranks(model, None, [callbacks.BroadcastGlobalVariablesCallback(0)])
    assert_replicas_equal(model, fit_alone(small_model(), keras.optimizers.Adam(0.01), epochs=2))
    assert_same_arrays(*hvd.allgather_object(state_of(model.optimizer)), 0)


@on_ranks("keras_job")
def test_a_model_that_is_built_late_is_broadcast_but_not_its_local_variables_or_seeds(rank):
    keras.utils.set_random_seed(rank)
    own, dropout = keras.layers.Dense(3), keras.layers.Dropout(0.5)
    own.build([None, 3])
    model = keras.Sequential([own, dropout, keras.layers.Dense(2)])
    broadcast = horovod.keras.callbacks.BroadcastGlobalVariablesCallback(0, "", [own.kernel])
    fit_on_ranks(model, hvd.DistributedOptimizer(sgd()), [broadcast])
    mask = to_numpy(dropout(np.ones((1, 64), "float32"), training=True))
    first, second = hvd.allgather_object([mask, *model.get_weights()])
    assert [np.array_equal(*pair) for pair in zip(first, second)] == [False, False] + [True] * 3


@on_ranks("keras_job")
def test_models_that_differ_are_an_error(rank):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, use_bias=rank == 0)])
    hvd.allow_local_gradients(model)
    with pytest.raises(ValueError, match="models and optimizers differ"):
        fit_on_ranks(model, sgd(), [callbacks.BroadcastGlobalVariablesCallback(0)])


@on_ranks("keras_job")
def test_metrics_are_averaged_for_later_callbacks(rank):
    model = fit_on_ranks(
        small_model(),
        hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)),
        [callbacks.MetricAverageCallback()],
    )
    expected = fit_alone(small_model(), keras.optimizers.SGD(0.0)).history.history["loss"]
    assert model.history.history["loss"] == pytest.approx(expected)
    logs = {"each": np.array([rank, 2]), "text": f"rank {rank}", **({"own": 3} if rank else {})}
    callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert logs.pop("each").tolist() == [0.5, 2]
    assert logs == {"text": f"rank {rank}", **({"own": 3} if rank else {})}


def rates_under(*schedules, epochs, optimizer=None):
    rates, model = [], small_model()

    def record(batch, logs):
        rates.append(rate_of(model))

    recorder = keras.callbacks.LambdaCallback(on_train_batch_end=record)
    recorder.async_safe = False
    data = [array[: 2 * BATCH] for array in own_data()]
    fit(
        model,
        hvd.DistributedOptimizer(optimizer or sgd()),
        data,
        BATCH,
        [*schedules, recorder],
        epochs,
    )
    assert model.history.history["lr"] == pytest.approx(rates[1::2])
    return rates


@on_ranks("keras_job")
def test_the_learning_rate_follows_the_schedules(rank):
    schedule = callbacks.LearningRateScheduleCallback
    with mock.patch("builtins.print") as printed:
        rates = rates_under(
            callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=2, verbose=1),
            schedule(0.04, 0.5, start_epoch=3, end_epoch=5),
            schedule(0.01, lambda epoch: epoch, start_epoch=6, staircase=False),
            epochs=7,
        )
    by_epoch = [(5, 6), (7, 8), (8, 8), (4, 4), (2, 2), (2, 2), (6, 6.5)]
    assert rates == pytest.approx(np.ravel(by_epoch) / 100)
    said = ["\nEpoch 2: finished gradual learning rate warmup to 0.08."] * (rank == 0)
    assert [call.args[0] for call in printed.call_args_list] == said
    unknown = schedule(0.1, 1.0, staircase=False)
    unknown.set_params({"steps": None})
    with pytest.raises(ValueError, match="steps_per_epoch"):
        unknown.on_train_begin()


@pytest.mark.parametrize("corrected", [True, False])
@on_ranks("keras_job")
def test_momentum_is_corrected_for_a_new_rate(rank, corrected):
    for family in [keras.optimizers] + ([] if IS_KERAS_3 else [keras.optimizers.legacy]):
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = hvd.allow_local_gradients(keras.Sequential([keras.Input([1]), layer]))
        model.compile(family.SGD(1.0, momentum=0.5), loss="mae")  # The gradient is always -1.
        schedule = callbacks.LearningRateScheduleCallback(1.0, 3.0, momentum_correction=corrected)
        fit(model, None, (np.ones((1, 1)), np.full((1, 1), 99.0)), 1, [schedule], epochs=3)
        weight = velocity = 0
        for rate in 1, 3, 9:
            velocity = 0.5 * (3 if corrected else 1) * velocity + rate
            weight += velocity
        assert model.get_weights()[0].item() == weight


@on_ranks("keras_job")
def test_only_the_best_model_is_kept(rank):
    with shared_directory() as directory:
        for name, best in {
            "a.weights.h5": callbacks.BestModelCheckpoint("loss", 0, True),
            "b.keras": horovod.keras.callbacks.BestModelCheckpoint("loss", 0, "min"),
        }.items():
            with pytest.raises(ValueError, match="filepath"):
                fit_on_ranks(small_model(), sgd(), [best])
            best.filepath = str(directory / f"{rank}{name}")
            worsening = callbacks.LearningRateScheduleCallback(0.001, 2000.0)
            fit_on_ranks(
                hvd.allow_local_gradients(small_model()), sgd(), [best, worsening], epochs=2
            )
            kept = small_model(3)
            kept.load_weights(best.filepath)
            first = fit_on_ranks(small_model(), keras.optimizers.SGD(0.001, momentum=0.9))
            assert_same_arrays(kept.get_weights(), first.get_weights())
