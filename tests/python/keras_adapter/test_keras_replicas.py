"""`fit` never lets the replicas drift apart unnoticed, and resumes where it stopped."""

from types import SimpleNamespace

import numpy as np
import pytest

from adapter_support import assert_keeps_place, shared_directory
from jobs import on_ranks
from keras_support import (
    BATCH,
    assert_replicas_equal,
    fit_alone,
    fit_on_ranks,
    hvd,
    keras,
    own_data,
    rate_of,
    sgd,
    small_model,
    to_numpy,
)


def broadcast():
    return [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]


@on_ranks("keras_job")
def test_a_fit_that_reduces_nothing_is_an_error_until_the_optimizer_is_wrapped(rank):
    with shared_directory() as folder:
        fit_on_ranks(small_model(), hvd.DistributedOptimizer(sgd())).save(folder / f"{rank}.keras")
        model = keras.models.load_model(folder / f"{rank}.keras")
    for callbacks in broadcast(), [hvd.callbacks.MetricAverageCallback()]:
        with pytest.raises(ValueError, match=r"reduced no gradient.*DistributedOptimizer"):
            fit_on_ranks(model, None, callbacks)
    hvd.DistributedOptimizer(model.optimizer)  # With no new `compile`.
    assert_replicas_equal(fit_on_ranks(model, None, broadcast()), model)


@on_ranks("keras_job")
def test_wrapping_after_compile_takes_effect(rank):
    model = small_model()
    model.compile(sgd(), "mse")
    assert hvd.DistributedOptimizer(model.optimizer) is model.optimizer
    assert_replicas_equal(fit_on_ranks(model, None, broadcast()), fit_alone(small_model(), sgd()))


@on_ranks("keras_job")
def test_a_script_may_say_that_each_rank_trains_alone(rank):
    model = fit_on_ranks(hvd.allow_local_gradients(small_model()), sgd(), broadcast())
    first, second = hvd.allgather_object(model.get_weights()[0])
    assert not np.allclose(first, second)


@pytest.mark.parametrize("reduces", ["gradients", "the loss"])
@on_ranks("tf_keras_job")
def test_a_step_of_the_scripts_own_must_reduce_more_than_its_loss(rank, reduces):
    import horovod.tensorflow as hvd_tf
    import tensorflow as tf

    class Model(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                y = self.norm(self(data[0]), training=True)
                loss = tf.reduce_mean(tf.square(y - data[1]))
            gradients = tape.gradient(loss, self.trainable_variables)
            if reduces == "gradients":
                gradients = hvd_tf.grouped_allreduce(gradients, name="g", ignore_name_scope=True)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_variables))
            return {"average": hvd_tf.allreduce(loss, name="loss", ignore_name_scope=True)}

    model = small_model()
    wrapper = type("Wrapper", (Model,), {"call": lambda self, x: self.inner(x)})()
    wrapper.inner, wrapper.norm = model, hvd_tf.SyncBatchNormalization(name="norm")
    wrapper.norm.build((None, 2))
    if reduces == "gradients":
        assert_replicas_equal(fit_on_ranks(wrapper, sgd(), broadcast()), wrapper)
        return
    with pytest.raises(ValueError, match="reduced no gradient"):
        fit_on_ranks(wrapper, sgd(), broadcast())


@on_ranks("tf_keras_job")
def test_one_wrapped_optimizer_does_not_excuse_another(rank):
    import tensorflow as tf

    class Pair(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
            variables = self.trainable_variables
            pairs = list(zip(tape.gradient(loss, variables), variables))
            self.optimizer.apply_gradients(pairs[:2])
            self.second.apply_gradients(pairs[2:])
            return {}

    model = small_model(kind=Pair)
    model.second = sgd()
    with pytest.raises(ValueError, match="reduced no gradient"):
        fit_on_ranks(model, hvd.DistributedOptimizer(sgd()), broadcast())
    hvd.DistributedOptimizer(model.second)
    again = fit_on_ranks(model, None, broadcast())
    assert_replicas_equal(again, again)


@on_ranks("keras_job")
def test_a_generator_that_outlives_a_reset_is_not_read_past_again(rank):
    def read_by(batches, done):
        callback = hvd.elastic.UpdateBatchStateCallback(SimpleNamespace(batch=done))
        model.fit(batches, steps_per_epoch=100, callbacks=[callback], verbose=0, shuffle=False)
        return next(batches)[0].item(0)

    def numbered():
        return ((np.full((1, 3), n, "float32"), np.zeros((1, 2), "float32")) for n in range(999))

    model, survivor = small_model(), numbered()
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    next(survivor)
    assert read_by(survivor, 98) < 50 < read_by(numbered(), 98)  # Keras reads a few ahead.


@on_ranks("keras_job")
def test_a_callback_that_monitors_a_metric_sees_its_average_wherever_it_stands(rank):
    stopping = keras.callbacks.EarlyStopping("loss")
    callbacks = [stopping, hvd.callbacks.MetricAverageCallback()]
    fit_on_ranks(small_model(), hvd.DistributedOptimizer(sgd()), callbacks)
    assert len(set(hvd.allgather_object(float(stopping.best)))) == 1


@pytest.mark.parametrize("data", ["arrays", "a generator"])
@pytest.mark.parametrize("first_epoch", [1, 0], ids=["initial_epoch", "fewer epochs"])
@on_ranks("keras_job")
def test_a_resumed_epoch_goes_on_with_its_data_and_its_schedules(rank, first_epoch, data):
    class Stop(Exception):
        pass

    def train(model, state, first_epoch, stop_at=None):
        def before(batch, logs=None):
            if (state.epoch, batch) == stop_at:
                raise Stop

        watch = keras.callbacks.LambdaCallback()
        watch.on_train_batch_begin = before
        watch.on_train_batch_end = lambda *_, **__: rates.append(rate_of(model))
        callbacks = [
            watch,
            hvd.callbacks.LearningRateWarmupCallback(0.1, 2),
            hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=2),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
        ]
        options = {"epochs": 3 - state.epoch + first_epoch, "initial_epoch": first_epoch}
        options |= {"callbacks": callbacks, "shuffle": False, "verbose": 0}
        if data == "arrays":
            model.fit(*own_data(), BATCH, **options)
        else:
            batches = list(zip(*(np.split(array, 6) for array in own_data())))
            model.fit((each for each in batches * 4), steps_per_epoch=6, **options)
        return model

    def compiled():
        model = small_model()
        model.compile(hvd.DistributedOptimizer(sgd()), "mse")
        return model, SimpleNamespace(epoch=0, batch=0)

    rates = []
    undisturbed, expected_rates, rates = train(*compiled(), 0), rates, []
    model, state = compiled()
    with pytest.raises(Stop):
        train(model, state, 0, stop_at=(1, 4))
    assert (state.epoch, state.batch) == (1, 4)
    assert_replicas_equal(train(model, state, first_epoch), undisturbed, 0)
    assert rates == expected_rates


@on_ranks("keras_job")
def test_a_refused_call_keeps_its_place(rank):
    assert_keeps_place(lambda x, bad: hvd.allreduce(x, op=9 if bad else None), np.float32)


@on_ranks("keras_3_job")
def test_a_sum_of_the_scripts_own_is_not_summed_again(rank):
    x, optimizer = keras.Variable(np.zeros(3)), keras.optimizers.SGD(1.0)
    optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
    own = keras.ops.full((3,), rank + 1.0)
    hvd.allreduce(keras.ops.ones((5,)))  # A metric.
    optimizer.apply([own], [x])
    with pytest.raises(ValueError, match="would count twice"):
        optimizer.apply([hvd.allreduce(own, op=hvd.Sum) / 2], [x])
    assert to_numpy(x).tolist() == [-3] * 3
    hvd.allreduce(keras.ops.ones((5,)))
    optimizer.apply([keras.ops.eye(3)[rank]], [x])  # The same values, in other places.
    assert to_numpy(x).tolist() == [-4, -4, -3]
