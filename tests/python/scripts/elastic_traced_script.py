"""Traces functions among three ranks, and runs them again after rank 0 has gone."""

import os

import horovod.tensorflow as hvd
import tensorflow as tf

from elastic_events import note

hvd.init()
local = tf.Variable(1.0)


@tf.function
def gradients():
    x = tf.ones([6])
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = local * 6
    tape.register_local_source(local)
    found = [tape.gradient(loss, [local])[0]]
    for call in (
        lambda: hvd.broadcast(x, 0),
        lambda: hvd.reducescatter(x, op=hvd.Sum),
        lambda: hvd.allgather(x) * tf.repeat(tf.cast(tf.range(hvd.size_op()), tf.float32), 6),
    ):
        with tf.GradientTape() as plain:
            plain.watch(x)
            y = call()
        found.append(plain.gradient(y, x)[0])
    return tf.stack(found)


size = tf.function(lambda: tf.constant(hvd.size()))


@hvd.elastic.run
def train(state):
    found = gradients().numpy().tolist()
    try:
        traced = int(size())
    except tf.errors.InvalidArgumentError as error:
        traced = error.message
    if (hvd.rank(), hvd.size()) == (0, 3):
        os._exit(1)
    state.commit()
    note("end", gradients=found, traced=traced)


train(hvd.elastic.TensorFlowState([local]))
