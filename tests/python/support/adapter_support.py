"""What the tests of all framework adapters share. It imports no framework."""

import contextlib
import json
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import ringfuse as rf
from jobs import DATA
from ringfuse._comm import operations


@contextlib.contextmanager
def process_set_of(ranks):
    process_set = rf.add_process_set(ranks)
    try:
        yield process_set
    finally:
        rf.remove_process_set(process_set)


def small_buckets():
    """Even a tiny model then has buckets in flight while backward runs."""
    return mock.patch.multiple("ringfuse._adapter.buckets", BUCKET_BYTES=150, GPU_BUCKET_BYTES=300)


@contextlib.contextmanager
def shared_directory():
    with tempfile.TemporaryDirectory() as own:
        yield Path(rf.broadcast_object(own))
        rf.barrier()


@contextlib.contextmanager
def counting_reductions():
    """Gives a list, which gets the number of elements of each allreduce that a gradient is in."""
    counts, original = [], operations.grouped_allreduce

    def counted(tensors, *arguments):
        counts.append(sum(int(np.prod(tensor.shape)) for tensor in tensors))
        return original(tensors, *arguments)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(operations, "grouped_allreduce", counted))
        if buckets := sys.modules.get("ringfuse.torch._buckets"):
            stack.enter_context(mock.patch.object(buckets, "grouped_allreduce", counted))
        yield counts


def assert_keeps_place(call, as_tensor, rank=None):
    """`call(x, bad)` gives a tensor of the value that fills `x` on all ranks, or raises if `bad`.

    Rank 1's calls are bad twice in a row. Each later one must still meet the peers' of its step.
    """
    rank = rf.rank() if rank is None else rank
    for step in range(5):
        bad_step, outcome = step in (1, 2), None
        try:
            outcome = call(as_tensor(np.full(6, 10.0**step)), bad_step and rank == 1)
        except Exception as error:
            if not bad_step or (rank != 1 and "rank 1 has one that was refused" not in str(error)):
                raise
        else:
            assert not bad_step, f"step {step} gave {outcome}"
            assert all(float(value) == 10.0**step for value in outcome), f"step {step}: {outcome}"


def run_example(path, *arguments):
    """Runs it in this process, and returns what it printed."""
    command = ["example", *map(str, arguments)]
    with mock.patch.object(sys, "argv", command), mock.patch("builtins.print") as printed:
        runpy.run_path(str(path), run_name="__main__")
    return [call.args[0] for call in printed.call_args_list]


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def assert_same_numbers(got, expected, case, tolerance=1e-8):
    if isinstance(expected, list):
        assert len(got) == len(expected), case
        tolerance = 1e-6 if "float32" in expected or "torch.float32" in expected else tolerance
        for ours, theirs in zip(got, expected):
            assert_same_numbers(ours, theirs, case, tolerance)
    elif isinstance(expected, float):
        np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=case)
    else:
        assert got == expected, case


def assert_same_cases(got, expected):
    assert got.keys() == expected.keys()
    for case in expected:
        assert_same_numbers(got[case], expected[case], case)
