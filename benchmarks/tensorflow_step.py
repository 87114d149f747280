"""Times a `tf.function` step of the examples' CNN: on Ringfuse, alone, and under TensorFlow's
MultiWorkerMirroredStrategy, whose server listens on every interface. So `make bench` runs this on
test hosts only. Its arguments are the ranks' addresses.
"""

import json
import os
import runpy
import socket
import sys
from pathlib import Path

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

from racing import race, report

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/fashion_mnist_keras.py"))
BATCH = 64


def mirrored_strategy(addresses):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        workers = hvd.allgather_object(f"{addresses[hvd.rank()]}:{unused.getsockname()[1]}")
    task = {"type": "worker", "index": hvd.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def trainer(wrap_tape=lambda tape: tape, reduce=lambda gradient: gradient, loss_scale=1):
    tf.keras.utils.set_random_seed(0)
    model, optimizer = EXAMPLE["make_model"](), tf.keras.optimizers.Adam(1e-4, epsilon=1e-3)
    optimizer.build(model.trainable_variables)

    def step(images, labels):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images))
            loss = tf.reduce_mean(losses) * loss_scale
        gradients = wrap_tape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(map(reduce, gradients), model.trainable_variables))

    return model, step


def main():
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    hvd.init()
    strategy = mirrored_strategy(sys.argv[1:])
    with strategy.scope():
        theirs, replica_step = trainer(loss_scale=1 / hvd.size())  # It sums the gradients.
    ours, our_step = trainer(hvd.DistributedGradientTape)
    steps = {
        "alone": trainer()[1],
        "ringfuse": our_step,
        "one_by_one": trainer(reduce=hvd.allreduce)[1],
        "multi_worker": lambda *batch: strategy.run(replica_step, batch),
    }
    random = np.random.default_rng(hvd.rank())
    images = tf.constant(random.uniform(0, 255, (BATCH, 28, 28, 1)), tf.float32)
    labels = tf.constant(random.integers(10, size=BATCH))
    traced = {name: tf.function(step) for name, step in steps.items()}
    figures = race({name: lambda f=f: f(images, labels) for name, f in traced.items()}, 40, 5)

    weights, expected = (
        np.concatenate([w.ravel() for w in m.get_weights()]) for m in (ours, theirs)
    )
    np.testing.assert_array_equal(weights, hvd.broadcast(weights, 0))
    np.testing.assert_allclose(weights, expected, atol=1e-3)
    report("tensorflow_step", weights.nbytes, figures)


if __name__ == "__main__":
    main()
