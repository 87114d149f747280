"""Scripts for Gloo, with `RINGFUSE_REPLACE=gloo` and no edit. Gloo itself is the oracle."""

import sys

import pytest
from torch.testing import assert_close

from jobs import RINGFUSE, run
from workloads import STACKS, launch, torchrun, usual_launcher

NOTICE = "ringfuse: serving the groups that ask for Gloo"


def compare(launcher, folder, *names):
    theirs, said = launch(launcher(), folder / "gloo", *names)
    assert NOTICE not in said
    ours, said = launch(launcher(), folder / "ringfuse", *names, RINGFUSE_REPLACE="gloo")
    assert said.count(NOTICE) == 1
    for name in names:
        assert not theirs[name].pop("back end").startswith("ringfuse")
        assert ours[name].pop("back end").startswith("ringfuse")
        for results in theirs[name], ours[name]:
            results.pop("seconds", None)
    assert_close(ours, theirs)
    return ours


def test_ddp_fsdp2_and_pipelining(tmp_path):
    compare(lambda: torchrun(2), tmp_path, "ddp", "fsdp2", "pipelining")


@pytest.mark.full
def test_compiled_and_tensor_parallel_models(tmp_path):
    names = "compiled_ddp", "compiled_collective", "tensor_parallel"
    compare(lambda: torchrun(2), tmp_path, *names)


@pytest.mark.full
def test_hsdp_and_a_checkpoint_that_loads_at_another_size(tmp_path):
    saved = compare(lambda: torchrun(4), tmp_path, "hsdp", "async_save")["async_save"]
    loaded = compare(lambda: torchrun(3), tmp_path, "load")["load"]
    assert_close(loaded["weights"], saved["weights"], rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("stack", STACKS)
def test_a_stack_under_its_own_launcher(tmp_path, stack):
    compare(lambda: usual_launcher(stack), tmp_path, stack)


@pytest.mark.full
def test_another_value_of_the_variable_is_refused():
    finished = run(sys.executable, "-c", "import torch", RINGFUSE_REPLACE="nccl")
    assert (
        "RINGFUSE_REPLACE must be gloo, sagemaker, both with a comma, or empty, not 'nccl'"
        in finished.stderr
    )
    assert "invalid choice" in run(RINGFUSE, "run", "--replace", "nccl", "-np", 1, "true").stderr
