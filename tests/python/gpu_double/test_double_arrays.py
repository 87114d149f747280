"""GPU arrays on their way through Python, with the C++ tests' double as the CUDA module."""

import sys
import time
import weakref

import numpy as np
import pytest

import fake_gpu
import ringfuse as rf


@pytest.fixture(scope="module")
def one_rank(on_double):
    with on_double("a") as running:
        yield running
        running.run(lambda rank: fake_gpu.assert_no_rule_was_broken())
        assert running.close() == 0


@pytest.mark.parametrize(("library", "stream"), [("fake_gpu", 1), ("cupy", -1)])
def test_results_come_back_as_the_librarys_arrays(one_rank, library, stream):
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

    one_rank.run(check)


def test_an_array_is_let_go_without_a_further_call(one_rank):
    def check(rank):
        array = fake_gpu.Array(np.ones(3))
        memory = weakref.ref(array.values)
        rf.allreduce_(array)
        del array
        while memory() is not None:
            time.sleep(0.01)

    one_rank.run(check)


def test_an_array_is_let_go_at_the_wait_if_its_library_tells_its_stream(one_rank):
    def check(rank):
        values = np.ones(3)
        with fake_gpu.held_stream() as release:
            handle = rf.allreduce_async_(fake_gpu.like_cupy(view := values[:]))
            memory = weakref.ref(view)
            del view
            rf.synchronize(handle)
            is_gone = memory() is None
            release()
        rf.allreduce_(fake_gpu.Array(np.ones(1)))  # It waits for the GPU, which has `values`.
        assert is_gone

    one_rank.run(check)


def test_managed_memory_is_on_the_gpu_that_the_driver_names(one_rank):
    def check(rank):
        array = fake_gpu.Array(np.ones(3))
        array.__dlpack_device__ = lambda: (13, 0)  # DLPack gives it no device's number.
        with fake_gpu.counting("streams on GPU 1") as counts:
            rf.allreduce_(array)
        assert counts == {"streams on GPU 1": 1}

    one_rank.run(check)


def test_a_group_shares_one_device(one_rank):
    def check(rank):
        with pytest.raises(ValueError, match="one is on GPU 0 and one on the CPU"):
            rf.grouped_allreduce([fake_gpu.Array([1.0]), np.ones(1)])

    one_rank.run(check)
