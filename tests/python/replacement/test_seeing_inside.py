"""The debugger and the profiler, on scripts for torchrun under `ringfuse run`."""

import json
import sys

import numpy as np
import pytest

from jobs import RINGFUSE, run, succeed
from ringfuse.debugger import modes
from ringfuse.debugger.trials import create_trial
from ringfuse.profiler._profile import Profile
from workloads import launch

# A workload, the weight that it poisons, and the name of its loss.
CASES = [
    ("ddp", "Sequential_0.weight", "MSELoss_output_0"),
    ("fsdp2", "FSDPSequential_0.weight", "MSELoss_output_0"),
    ("trainer", "LlamaForCausalLM_lm_head.weight", "loss_output_0"),
    ("lightning", "Task_net.2.weight", "loss_output_0"),
]


def watched(folder, name, *options, **variables):
    launcher = RINGFUSE, "run", "-np", 2, "--replace", "gloo", *options, sys.executable
    results, said = launch(launcher, folder, name, **variables)
    assert "cannot save" not in said
    assert "training goes on" not in said
    assert "not watched" not in said
    return results[name]


def findings(folder):
    verdicts = json.loads(run(RINGFUSE, "debug", folder, "--json").stdout)
    return {each["rule"]: each for each in verdicts if each["status"] == "IssuesFound"}


@pytest.mark.quick_only("fsdp2")
@pytest.mark.parametrize(("name", "weight", "loss"), CASES, ids=[case[0] for case in CASES])
def test_the_debugger_saves_the_run_and_names_the_weight_behind_a_nan(tmp_path, name, weight, loss):
    options = "--debug", tmp_path / "run", "--profile", tmp_path / "profile"
    result = watched(tmp_path, name, *options, STEPS="4", POISONED="3")
    trial = create_trial(str(tmp_path / "run"))
    for saved in weight, f"gradient/{weight}":
        values = trial.tensor(saved).value(0, modes.TRAIN)
        assert values.shape in [tuple(each.shape) for each in result["weights"]]
        assert np.isfinite(values).all()
        assert values.any()
    assert trial.tensor(loss).steps(modes.TRAIN)[0] == 0
    assert trial.tensor(loss).steps(modes.EVAL)
    history = trial._run.workers[0].losses[loss, modes.TRAIN].values
    assert history[:3] == pytest.approx(
        result["losses"][:3], rel=0.1 if name == "trainer" else 1e-6
    )
    source = findings(tmp_path / "run")["NonFiniteSource"]
    assert (source["rank"], source["tensor"]) == (1, f"gradient/{weight}")
    report = json.loads(succeed(RINGFUSE, "report", tmp_path / "profile", "--json"))
    assert {each["rule"]: each["status"] for each in report}["MaxInitializationTime"] != "Error"


@pytest.mark.full
def test_a_tensor_parallel_run_saves_its_shards_and_has_no_finding(tmp_path):
    result = watched(tmp_path, "tensor_parallel", "--debug", tmp_path / "run")
    trial = create_trial(str(tmp_path / "run"))
    rows, columns = result["weights"][0].shape
    for name in "Sequential_0.weight", "gradient/Sequential_0.weight":
        assert trial.tensor(name).value(0).shape == (rows // 2, columns)
    assert not findings(tmp_path / "run")


def test_the_profiler_does_not_call_imports_the_scripts_own_work(tmp_path):
    (tmp_path / "slow_library.py").write_text("import time\ntime.sleep(1.5)\n")
    (tmp_path / "train.py").write_text(
        "import ringfuse, slow_library\n"
        "ringfuse.init()\n"
        "with ringfuse.span('forward'): pass\n"
        "with ringfuse.span('backward'): pass\n"
    )
    profiled = RINGFUSE, "run", "-np", 1, "--gloo", "--profile", tmp_path / "profile"
    succeed(*profiled, sys.executable, tmp_path / "train.py")
    assert Profile(str(tmp_path / "profile")).ranks[0].about["imports"] >= 1.5
