"""The debugger and the profiler on real GPUs."""

import sys
import textwrap

import numpy as np
import pytest
import smdebug.pytorch as smd
import torch

from debugger_support import REDUCTIONS, assert_saved
from gpu_support import needs_gpu, stall
from jobs import TESTS
from profiler_support import events, findings, profile
from ringfuse.profiler._record.probe import Probe
from torch_debug_script import train

pytestmark = needs_gpu

EVERY_STEP = {"save_config": smd.SaveConfig(save_interval=1), "save_all": True}


def train_with_hook(folder, **options):
    hook = smd.Hook(folder, **EVERY_STEP, **options)

    def prepare(model, loss):
        model.register_forward_pre_hook(lambda *_: stall(0.01))
        hook.register_module(model)
        hook.register_loss(loss)

    with torch.device("cuda"):
        seen = train(prepare)
    hook.close()
    return {key: value.cpu() for key, value in seen.items()}, smd.create_trial(folder)


def test_the_debugger_saves_the_gpus_values_and_changes_none(tmp_path):
    with torch.device("cuda"):
        expected = train()
    seen, trial = train_with_hook(tmp_path)
    torch.testing.assert_close(seen, expected, rtol=0, atol=0, check_device=False)
    assert_saved(trial, seen)


def test_the_debuggers_reductions_are_numpys(tmp_path):
    seen, trial = train_with_hook(tmp_path, reduction_config=smd.ReductionConfig(["mean"]))
    for name in "Net_fc1.weight", "gradient/Net_fc2.weight", "Net_output_0":
        for reduction, oracle in REDUCTIONS.items():
            expected = oracle(np.asarray(seen[name, 3], float))
            got = trial.tensor(name).reduction_value(3, reduction)
            assert got == pytest.approx(expected, 1e-4, 1e-6), (name, reduction)


def test_the_profiler_reads_the_gpus():
    readings = {each.dimension: each.value for each in Probe(["0"]).read() if each.type == "gpu"}
    free, total = torch.cuda.mem_get_info(0)
    assert 0 <= readings["GPUUtilization"] <= 100
    assert readings["GPUMemoryUtilization"] == pytest.approx(100 - 100 * free / total, abs=20)


def test_the_profilers_window_has_the_kernels_of_its_steps(tmp_path):
    script = textwrap.dedent("""
        import torch, horovod.torch as hvd
        hvd.init()
        model, inputs = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device="cuda")
        for _ in range(6):
            model(inputs).sum().backward()
            hvd.allreduce_(model.weight.grad, prescale_factor=0.5).sum().item()
    """)
    config = {"ProfilingParameters": {"DetailedProfilingConfig": {"StartStep": 2, "NumSteps": 2}}}
    profile(folder := tmp_path / "run", sys.executable, "-c", script, ranks=1, config=config)
    steps = events(folder, "step")
    kernels = [each for each in events(folder, "operator") if each.event_args["device"] == "GPU"]
    assert sum("dense_copy" in each.event_name for each in kernels) == 2
    assert all(steps[2].start_time < each.start_time < steps[3].end_time for each in kernels)


@pytest.mark.parametrize("wrapper", ["horovod", "ddp"])
def test_the_profiler_names_a_slow_gpu(tmp_path, wrapper):
    script = textwrap.dedent("""
        import sys, torch, horovod.torch as hvd
        from gpu_support import choose_gpu, stall
        hvd.init()
        choose_gpu(hvd.rank(), hvd.size())
        model = torch.nn.Linear(64, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        if sys.argv[1] == "ddp":
            torch.distributed.init_process_group("ringfuse")
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            optimizer = hvd.DistributedOptimizer(optimizer)
        for _ in range(20):
            optimizer.zero_grad()
            loss = model(torch.ones(8, 64, device="cuda")).sum()
            stall(0.2 * hvd.rank())
            loss.backward()
            optimizer.step()
            loss.item()
    """)
    command = sys.executable, "-c", script, wrapper
    profile(tmp_path, *command, PYTHONPATH=str(TESTS / "support"))
    [found] = findings(tmp_path, "--rule", "Straggler")
    assert found["message"].startswith("The GPU of rank 1")
