"""TensorFlow after `set_visible_devices`: it calls its GPU number 0, and the driver number 1."""

from unittest import mock

import numpy as np

import fake_gpu
from ringfuse._comm.arrays import library_of


def test_it_uses_the_gpu_that_the_memory_is_on_and_waits_for_it_once_a_bucket(on_double):
    def case(rank):
        import horovod.tensorflow as hvd
        import tensorflow as tf

        def adopt(capsule):
            assert fake_gpu.device_in(capsule) == (2, 0)
            return real.from_dlpack(fake_gpu.moved(capsule, (1, 0)))

        library, real = library_of(tf.ones([1])), tf.experimental.dlpack
        library._dlpack = dlpack = mock.Mock(from_dlpack=adopt)
        dlpack.to_dlpack.side_effect = lambda x: fake_gpu.moved(real.to_dlpack(x), (2, 0))
        library.is_on_gpu = lambda tensor: True

        assert hvd.allgather(tf.zeros([0])).shape == [0]  # It has no memory to ask about.
        np.testing.assert_array_equal(hvd.allgather(tf.constant([1, 2])), [1, 2, 1, 2])
        values = tf.constant([1.0, 2.0])
        np.testing.assert_array_equal(hvd.allreduce(values, op=hvd.Sum), [2, 4])
        np.testing.assert_array_equal(values, [1, 2])
        assert [fake_gpu.count(f"streams on GPU {gpu}") for gpu in (0, 1)] == [0, 1]

        weights = [tf.Variable(tf.fill([count], 3.0)) for count in (5, 40_000, 50_000)]

        def gradients():
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = sum(tf.reduce_sum(each**2) for each in weights)
            return tape.gradient(loss, weights)

        with mock.patch("tensorflow.config.list_logical_devices", lambda kind: [kind]):
            for function in gradients, tf.function(gradients):
                dlpack.reset_mock()
                for gradient in function():
                    np.testing.assert_array_equal(gradient, 6)
                assert dlpack.to_dlpack.call_count == 1
        fake_gpu.assert_no_rule_was_broken()

    with on_double("aa", TF_CPP_MIN_LOG_LEVEL="2", CUDA_VISIBLE_DEVICES="") as job:
        job.run(case)
