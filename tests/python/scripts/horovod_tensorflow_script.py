"""A TensorFlow script for Horovod, which knows nothing of Ringfuse, and the numbers that it gives.

`data/horovod-tensorflow-2-ranks.json` holds what real Horovod 0.28.1, with TensorFlow and Keras
2.15, printed for `mpirun -np 2 python horovod_tensorflow_script.py`.
"""

import json

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf

keras = tf.keras


def draw(*shape, seed=0, dtype=tf.float64):
    return tf.cast(np.random.RandomState([seed, hvd.rank()]).uniform(-8, 8, shape), dtype)


def gradient(function, rows):
    x = draw(rows, 2)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
        loss = tf.reduce_sum(y * y) * (hvd.rank() + 1)
    return tape.gradient(loss, x)


def collectives():
    slices = tf.IndexedSlices(draw(2, 2), tf.constant([hvd.rank(), 3]), tf.constant([4, 2]))
    scales = {"prescale_factor": 0.75, "postscale_factor": 2.5}
    return {
        "integer average": hvd.allreduce(draw(6, dtype=tf.int32)),
        "scaled": hvd.allreduce(draw(3), op=hvd.Sum, **scales),
        "slices": tf.convert_to_tensor(hvd.allreduce(slices)),
        "alltoall": list(hvd.alltoall(draw(3), splits=[1, 2])),
        "reducescatter": hvd.reducescatter(draw(3, 2), op=hvd.Sum),
        "allreduce gradient": gradient(lambda x: hvd.allreduce(x, **scales), 2),
        "allgather gradient": gradient(hvd.allgather, hvd.rank() + 1),
        "broadcast gradient": gradient(lambda x: hvd.broadcast(x, 1), 2),
        "alltoall gradient": gradient(hvd.alltoall, 4),
        "reducescatter gradient": gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum), 3),
        "average reducescatter gradient": gradient(hvd.reducescatter, 3),
    }


def tape():
    shared, local = tf.Variable(np.ones(2)), tf.Variable(np.ones(2))
    with hvd.DistributedGradientTape(tf.GradientTape(), gradient_predivide_factor=2.0) as recording:
        loss = tf.reduce_sum(draw(2) * shared * local)
    recording.register_local_source(local)
    return recording.gradient(loss, [shared, local])


def fit(callbacks=(), normalize=False, **options):
    middle = [hvd.SyncBatchNormalization(momentum=0.5)] if normalize else []
    layer = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input([2]), *middle, layer])
    family = keras.optimizers if hasattr(keras, "ops") else keras.optimizers.legacy
    optimizer = hvd_keras.DistributedOptimizer(family.SGD(0.002, momentum=0.9), **options)
    model.compile(optimizer, "mse")
    data = draw(8, 2, dtype=tf.float32), draw(8, 1, seed=1, dtype=tf.float32)
    callbacks = [hvd_keras.callbacks.MetricAverageCallback(), *callbacks]
    history = model.fit(*data, 2, 3, 0, callbacks, shuffle=False).history
    logs = [tf.constant(history[key], tf.float32) for key in sorted(history)]
    return [*map(tf.constant, model.get_weights()), *logs, tf.constant(int(optimizer.iterations))]


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    values = [float(f"{x:.10g}") for x in value.numpy().ravel().tolist()]
    return [value.dtype.name, value.shape.as_list(), values]


def numbers():
    """By case, what each rank got."""
    warmup = hvd_keras.callbacks.LearningRateWarmupCallback(0.004, warmup_epochs=2)
    decay = hvd_keras.callbacks.LearningRateScheduleCallback(0.003, 0.5, start_epoch=1)
    mine = {
        **collectives(),
        "tape": tape(),
        "fit": fit(op=hvd.Sum),
        "warmup": fit([warmup]),
        "decay": fit([decay]),
        "passes": fit(backward_passes_per_step=2),
        "averaged passes": fit(backward_passes_per_step=4, average_aggregated_gradients=True),
        "batch normalization": fit(normalize=True),
    }
    everyone = hvd.allgather_object({name: plain(value) for name, value in mine.items()})
    return {name: [theirs[name] for theirs in everyone] for name in mine}


if __name__ == "__main__":
    hvd.init()
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in numbers().items()]
    if hvd.rank() == 0:
        print("{\n" + ",\n".join(lines) + "\n}")
