"""GPU arrays on their way through Python, with the C++ tests' double as the CUDA module."""

import shutil
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import fake_gpu
import ringfuse as rf
from jobs import ROOT, Job

DOUBLE = ROOT / "build/cuda/tests/cpp/libringfuse_cuda_double.so"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    assert DOUBLE.exists(), "run `make test-cuda-build` first"
    packages = tmp_path_factory.mktemp("packages")
    shutil.copytree(Path(rf.__file__).parent, packages / "ringfuse")
    shutil.copy(DOUBLE, packages / "ringfuse/lib/libringfuse_cuda.so")
    with Job("a", PYTHONPATH=str(packages)) as running:
        yield running
        assert running.close() == 0


@pytest.mark.parametrize(("library", "stream"), [("fake_gpu", 1), ("cupy", -1)])
def test_results_come_back_as_the_librarys_arrays(job, library, stream):
    def check(rank):
        sys.modules[library] = fake_gpu
        values = np.arange(6.0).reshape(2, 3)
        array = type("Array", (fake_gpu.Array,), {"__module__": library})(values.copy().T)
        scaled = {"op": rf.Sum, "prescale_factor": 2}
        calls = [
            (2, lambda: rf.allreduce(array, **scaled)),
            (2, lambda: rf.synchronize(rf.grouped_allreduce_async([array, array], **scaled))[1]),
            (2, lambda: rf.reducescatter(array, **scaled)),
            (1, lambda: rf.broadcast(array, 0)),
            (1, lambda: rf.allgather(array)),
            (1, lambda: rf.alltoall(array, [3])[0]),
            (2, lambda: rf.allreduce_(array, **scaled)),
        ]
        for factor, call in calls:
            assert call().values.tolist() == (factor * values.T).tolist()
        assert set(array.streams) == {stream}

        handle = rf.allreduce_async_(array)
        fake_gpu.streams_asked_for.clear()
        rf.synchronize(handle)
        assert fake_gpu.streams_asked_for == ([0] if library == "cupy" else [])

    job.run(check)


def test_an_array_is_let_go_without_a_further_call(job):
    def check(rank):
        array = fake_gpu.Array(np.ones(3))
        memory = weakref.ref(array.values)
        rf.allreduce_(array)
        del array
        while memory() is not None:
            time.sleep(0.01)

    job.run(check)


def test_a_group_shares_one_device(job):
    def check(rank):
        with pytest.raises(ValueError, match="one is on GPU 0 and one on the CPU"):
            rf.grouped_allreduce([fake_gpu.Array([1.0]), np.ones(1)])

    job.run(check)
