"""`ringfuse.empty`: tensors that the ranks of a host reduce with no copy."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import ringfuse as rf
from jobs import Job


def test_arrays_have_the_shape_and_dtype_and_reduce_in_any_job(job):
    def case(rank):
        for shape, dtype in ((300_001, "f4"), ((7, 9000), np.int64), ((), "f2"), ((0, 3), float)):
            array, plain = rf.empty(shape, dtype), np.empty(shape, dtype)
            assert (array.shape, array.dtype) == (plain.shape, plain.dtype)
            pattern = (np.arange(array.size) % 97).reshape(array.shape)
            array[...] = pattern + rank
            assert rf.allreduce_(array, op=rf.Sum) is array
            assert (array == pattern * rf.size() + sum(range(rf.size()))).all()

    job.run(case)


def test_torch_tensors_and_arrays_skip_the_copy_and_outlive_the_job(tmp_path):
    def case(rank):
        import torch

        tensors = [rf.empty((50, 1000), torch.bfloat16), rf.empty(50_000, torch.float32)]
        tensors += [rf.empty(50_000), rf.empty(50_000) if rank else np.empty(50_000, "f4")]
        for tensor in tensors:
            tensor[...] = 1 + 2 * rank
            rf.allreduce_(tensor)
        assert (tensors[0].dtype, tensors[0].shape) == (torch.bfloat16, (50, 1000))
        assert rf.empty((0, 2), torch.int64).shape == (0, 2)
        rf.shutdown()
        assert all((tensor == 2).all() for tensor in tensors)

    trace = tmp_path / "trace.json"
    with Job("aa", HOROVOD_TIMELINE=str(trace)) as job:
        job.run(case)
    events = [e for e in json.loads(trace.read_text()) if e["name"] == "SHM_ALLREDUCE"]
    algorithms = [event["args"]["algorithm"] for event in events if event["pid"] == 0]
    assert algorithms == ["zero_copy", "zero_copy", "zero_copy", "two_shot"]


def test_a_forked_child_that_frees_a_tensor_leaves_the_parents_values(pair):
    def case(_):
        array = rf.empty(100_000)
        array[:] = 5
        if (child := os.fork()) == 0:
            del array
            rf.empty(100_000)[:] = 6
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert (array == 5).all()

    pair.run(case)


def test_a_tensor_that_the_parent_frees_is_the_childs_until_that_exits(pair):
    def case(_):
        def offset_in_file(array):
            lines = Path("/proc/self/maps").read_text().splitlines()
            return next(x.split()[2] for x in lines if x.startswith(f"{array.ctypes.data:x}-"))

        count = 3_000_000  # No other case leaves a vacant place of this size.
        first = rf.empty(count)
        first[:], place = 7, offset_in_file(first)
        wait, go = os.pipe()
        if (child := os.fork()) == 0:
            os.read(wait, 1)
            intact = (first == 7).all()
            first[:] = 123
            os._exit(0 if intact else 1)
        del first
        second = rf.empty(count)
        second[:] = 9
        os.write(go, b"x")
        assert os.waitpid(child, 0)[1] == 0
        assert (second == 9).all()
        assert offset_in_file(rf.empty(count)) == place

    pair.run(case)


def test_bad_arguments_are_named(pair):
    def case(_):
        for shape in (-1, (2, -3), (1 << 40, 1 << 40)):
            with pytest.raises(ValueError, match="cannot allocate a tensor of shape"):
                rf.empty(shape)
        with pytest.raises(ValueError, match="cannot hold objects"):
            rf.empty(3, object)
        with pytest.raises(TypeError, match="float"):
            rf.empty(2.5)
        with pytest.raises(MemoryError, match=f"cannot allocate {4 << 50} bytes"):
            rf.empty(1 << 50)

    pair.run(case)
