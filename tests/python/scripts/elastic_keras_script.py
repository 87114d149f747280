"""Trains by `fit` or by a loop of its own, while rank 0 dies and a new rank comes.

All ranks have the same batches, so the result is that of one process, whatever the size.
"""

import os
import signal
import sys
import time
from pathlib import Path

import horovod.tensorflow.keras as hvd
import numpy as np

from elastic_events import note

sys.path.append(str(Path(__file__).parents[1] / "support"))
from keras_support import keras, small_model

EPOCHS, STEPS, DEATH_AT, WAIT_AT = 3, 4, 3, 6
BATCH = [np.random.default_rng(7).uniform(-1, 1, (4, n)).astype("float32") for n in (3, 2)]
DATA = [np.tile(array, (STEPS, 1)) for array in BATCH]


def fit(model, first_epoch=0, callbacks=()):
    options = {"verbose": 0, "callbacks": list(callbacks), "shuffle": False}
    model.fit(*DATA, len(BATCH[0]), EPOCHS, initial_epoch=first_epoch, **options)


def compiled(seed, wrap=lambda optimizer: optimizer):
    model = small_model(seed)
    model.compile(optimizer=wrap(keras.optimizers.Adam(0.01)), loss="mse")
    return model


def disturb(state, done):
    note("step", step=done)
    if (done, hvd.rank(), hvd.size()) == (DEATH_AT, 0, 2):
        os.kill(os.getpid(), signal.SIGKILL)
    while done == WAIT_AT and hvd.size() < 2:
        time.sleep(0.02)
        state.check_host_updates()


def by_fit():
    model = compiled(hvd.rank(), hvd.DistributedOptimizer)
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    disturbing = keras.callbacks.LambdaCallback()
    disturbing.on_train_batch_begin = lambda *_, **__: disturb(
        state, state.epoch * STEPS + state.batch
    )
    callbacks = [
        disturbing,
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
    ]
    hvd.elastic.run(lambda state: fit(model, state.epoch, callbacks))(state)
    return model


def by_loop(make_state):
    import horovod.tensorflow as hvd
    import tensorflow as tf

    model, optimizer = small_model(hvd.rank()), keras.optimizers.Adam(0.01)
    optimizer.build(model.trainable_variables)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(BATCH[0]) - BATCH[1]))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    @hvd.elastic.run
    def train(state):
        while state.done < EPOCHS * STEPS:
            disturb(state, state.done)
            step()
            state.done += 1
            if state.done % 2 == 0:
                state.commit()

    train(make_state(hvd.elastic, model, optimizer))
    return model


WAYS = {
    "fit": by_fit,
    "model": lambda: by_loop(lambda elastic, *both: elastic.TensorFlowKerasState(*both, done=0)),
    "variables": lambda: by_loop(
        lambda elastic, model, optimizer: elastic.TensorFlowState(
            [*model.variables, *optimizer.variables], done=0
        )
    ),
}

if __name__ == "__main__":
    hvd.init()
    trained, alone = WAYS[sys.argv[1]](), compiled(0)
    fit(alone)
    weights = (
        [w.tolist() for w in np.concatenate(m.get_weights(), None)] for m in (trained, alone)
    )
    note("end", **dict(zip(("weights", "expected"), weights)))
