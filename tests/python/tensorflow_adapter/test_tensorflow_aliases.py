"""TensorFlow and Keras under Horovod's names, and beside the numbers of real Horovod."""

import importlib
import sys

import horovod.keras
import horovod.tensorflow as hvd
import horovod.tensorflow.keras
import pytest
import tensorflow as tf
from horovod.common import util

import horovod_tensorflow_script
import ringfuse.keras
import ringfuse.tensorflow
from adapter_support import assert_same_cases, recorded
from jobs import ELSEWHERE, INSTALL_SECONDS, TESTS, python_with, run, succeed

IN_EVERY_MODULE = """init shutdown is_initialized rank size local_rank local_size cross_rank
cross_size is_homogeneous mpi_built gloo_built ddl_built ccl_built cuda_built rocm_built nccl_built
mpi_enabled gloo_enabled mpi_threads_supported start_timeline stop_timeline Average Sum Adasum Min
Max Product ProcessSet global_process_set add_process_set remove_process_set Compression"""


def test_a_script_gives_the_numbers_that_real_horovod_gave(tf_keras_job):
    got, _ = tf_keras_job.run(lambda rank: horovod_tensorflow_script.numbers())
    assert_same_cases(got, recorded("horovod-tensorflow-2-ranks"))


def test_the_aliases_are_ringfuses_own_objects():
    for name in IN_EVERY_MODULE.split():
        for module in hvd, horovod.keras, horovod.tensorflow.keras:
            assert getattr(module, name) is getattr(ringfuse, name)
    for name in ringfuse.tensorflow.__all__:
        assert (
            getattr(hvd, name) is getattr(hvd.mpi_ops, name) is getattr(ringfuse.tensorflow, name)
        )
    for name in ringfuse.keras.__all__:
        if name != "callbacks":
            assert getattr(horovod.tensorflow.keras, name) is getattr(ringfuse.keras, name)
    assert horovod.keras.callbacks.__name__ == "horovod.keras.callbacks"
    assert hvd.compression.FP16Compressor is hvd.Compression.fp16
    assert hvd.functions.broadcast_variables is hvd.broadcast_variables
    assert hvd.sync_batch_norm.SyncBatchNormalization is hvd.SyncBatchNormalization
    assert hvd._executing_eagerly is hvd.util._executing_eagerly is tf.executing_eagerly
    assert hvd.mpi_ops._basics._get_process_set_ids_and_ranks() == {}
    assert util.extension_available("tensorflow")
    assert importlib.import_module("horovod.tensorflow").gpu_available is util.gpu_available
    assert util.gpu_available("tensorflow") == bool(tf.config.list_physical_devices("GPU"))


def test_a_missing_framework_is_an_import_error_that_says_what_to_install():
    program = """
import importlib, sys
sys.modules.update(dict.fromkeys(["torch", "tensorflow", "keras"]))
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except ImportError as error:
        print(type(error).__name__, str(error).rpartition(": ")[2])
"""
    needs = {
        "horovod.torch": "torch",
        "horovod.tensorflow": "tensorflow",
        "horovod.keras": "keras",
        "smdistributed.dataparallel.tensorflow": "tensorflow",
        "smdistributed.dataparallel.torch.torch_smddp": "torch",
    }
    said = succeed(sys.executable, "-c", program, *needs).splitlines()
    assert said == [f"ImportError pip install {package}" for package in needs.values()]


@pytest.mark.full
def test_keras_on_pytorch_imports_no_tensorflow():
    program = """import sys, keras, horovod.keras as hvd
hvd.init()
hvd.DistributedOptimizer(keras.optimizers.SGD()).apply([hvd.allreduce(1.0)], [keras.Variable(1.0)])
print("tensorflow" in sys.modules)"""
    assert succeed(sys.executable, "-c", program, KERAS_BACKEND="torch") == "False\n"


@pytest.mark.full
def test_the_first_compile_already_keeps_the_collectives_from_xla():
    program = """import keras, horovod.keras as hvd
model = keras.Sequential()
model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), jit_compile=True)
assert not model.jit_compile"""
    succeed(sys.executable, "-c", program, KERAS_BACKEND="tensorflow")


@pytest.mark.full
def test_keras_on_jax_needs_no_tensorflow(wheel, tmp_path):
    python = python_with(tmp_path, wheel, "keras", "jax", "scipy")
    program = "import keras, horovod.keras as hvd; hvd.init(); print(hvd.allreduce([2.0]))"
    assert "[2.]" in succeed(python, "-c", program, KERAS_BACKEND="jax")
    assert (
        "pip install tensorflow"
        in run(python, "-c", "import horovod.keras", KERAS_BACKEND="tensorflow").stderr
    )


@pytest.mark.full
def test_one_wheel_passes_these_tests_on_the_first_tensorflow_with_keras_3(wheel, tmp_path):
    python = python_with(tmp_path, wheel, "tensorflow==2.16.*", "tf-keras==2.16.*", "keras==3.6.*")
    files = sorted([*TESTS.glob("tensorflow_adapter/test_*"), *TESTS.glob("*/test_*keras*.py")])
    selection = *ELSEWHERE, "-k", "not torch and not jax"
    succeed(python, "-m", "pytest", *files, *selection, timeout=INSTALL_SECONDS)
