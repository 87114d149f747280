"""TensorFlow's tensors on real GPUs."""

import importlib.util

import numpy as np
import pytest

from gpu_support import gpu_job, needs_gpu

pytestmark = [
    needs_gpu,
    pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="there is no TensorFlow"),
]


def test_tensors_stay_on_the_gpu_and_keras_trains_there():
    def case(rank):
        import horovod.tensorflow as hvd
        import tensorflow as tf

        import keras_support as k

        gpus = tf.config.list_physical_devices("GPU")
        tf.config.set_visible_devices(gpus[rank % len(gpus)], "GPU")
        tf.config.experimental.enable_tensor_float_32_execution(False)

        def collectives(x):
            late = tf.linalg.matmul(x, tf.eye(2048))  # It is still running at the submission.
            return hvd.allreduce(late), hvd.allgather(late), hvd.broadcast(late, 1)

        for function in collectives, tf.function(collectives):
            average, gathered, root = function(tf.fill([2048, 2048], float(rank)))
            assert all("GPU" in each.backing_device for each in (average, gathered, root))
            np.testing.assert_array_equal(average, 0.5)
            np.testing.assert_array_equal(gathered[:, 0], np.repeat([0, 1], 2048))
            np.testing.assert_array_equal(root, 1)
        table = tf.Variable(tf.ones([4, 2]))
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            rows = tf.gather(table, [[rank]])  # Its gradient's indices are on the host.
        np.testing.assert_array_equal(tape.gradient(rows, table).indices, [0, 1])
        broadcast = k.hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        model = k.fit_on_ranks(k.small_model(rank), hvd.DistributedOptimizer(k.sgd()), [broadcast])
        k.assert_replicas_equal(model, k.fit_alone(k.small_model(), k.sgd()), 1e-5)

    with gpu_job("aa", TF_FORCE_GPU_ALLOW_GROWTH="true") as job:
        job.run(case)
