"""Each rule fires on real training with its fault planted, and none on healthy training."""

import json
import time
from functools import partial

import numpy as np
import pytest
import smdebug.pytorch as smd
import torch
from smdebug import exceptions, rules
from smdebug.rules.rule import Rule
from torch import nn, optim

from debugger_support import debug, verdict, verdicts, with_status
from debugger_training import convolutional, perceptron, train
from jobs import RINGFUSE, run

FROZEN = {"make_optimizer": partial(optim.SGD, lr=0)}
TOO_FAST = {"make_optimizer": partial(optim.SGD, lr=1e4)}
TOO_FEW = {"rows": lambda labels: torch.arange(100), "make_optimizer": partial(optim.Adam, lr=0.01)}


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def model(*arguments, **options):
    return {"make_model": partial(perceptron, *arguments, **options)}


def with_few_of_class_3(labels):
    return ((labels != 3) | (torch.arange(len(labels)) % 25 == 0)).nonzero()[:, 0]


def reader_of_rows():
    return nn.Sequential(nn.Embedding(256, 4), nn.Flatten(), nn.Linear(4 * 28, 10))


def zero(layer):
    for parameter in layer.parameters():
        parameter.zero_()


def climb_from(start):
    return lambda step, optimizer: optimizer.param_groups[0].update(maximize=step >= start)


# The rule, the fault, and the tensor that it must name.
FAULTS = [
    ("LossNotDecreasing", {**FROZEN, "steps": 400}, "CrossEntropyLoss_output_0"),
    ("LossNotDecreasing", {"relabel": lambda y: torch.randint_like(y, 10), "steps": 900}, None),
    ("LossNotDecreasing", {"before_step": climb_from(200), "steps": 320}, None),
    ("VanishingGradient", model(nn.Sigmoid, 12), "gradient/Sequential_12.weight"),
    ("ExplodingTensor", TOO_FAST, "CrossEntropyLoss_output_0"),
    ("DeadRelu", model(edit=lambda layer: layer.bias[:24].fill_(-9)), "3_output_0"),
    ("SaturatedActivation", model(nn.Tanh, edit=lambda layer: layer.bias.fill_(30)), "3_input_0"),
    ("Overfit", {**TOO_FEW, "steps": 200, "evaluate_every": 20}, "CrossEntropyLoss_output_0"),
    ("Overtraining", {**TOO_FEW, "steps": 300, "evaluate_every": 20}, None),
    ("PoorWeightInitialization", model(depth=4, edit=lambda layer: layer.weight.normal_()), None),
    ("PoorWeightInitialization", model(nn.Tanh, 4, zero), None),
    ("WeightUpdateRatio", {"make_optimizer": partial(optim.Adam, lr=5)}, "Sequential_2.weight"),
    ("WeightUpdateRatio", {"make_optimizer": partial(optim.SGD, lr=1e-12)}, "Sequential_2.weight"),
    ("AllZero", {"make_model": convolutional, "prepare": lambda x: x // 256.0}, "0_input_0"),
    ("ClassImbalance", {"rows": with_few_of_class_3}, "CrossEntropyLoss_input_1"),
    (
        "UnchangedTensor",
        {"make_optimizer": lambda all_of_them: optim.Adam(list(all_of_them)[:-2])},
        "Sequential_6.weight",
    ),
    (
        "CheckInputImages",
        {"make_model": convolutional, "prepare": torch.Tensor.float, "steps": 90},
        "0_input_0",
    ),
    (
        "NLPSequenceRatio",
        {"make_model": reader_of_rows, "prepare": lambda images: images[:, 0, 1].long()},
        "0_input_0",
    ),
    ("Confusion", {"relabel": lambda y: torch.randint_like(y, 10), "steps": 100}, None),
]


@pytest.mark.parametrize(("rule", "fault", "tensor"), FAULTS, ids=[each[0] for each in FAULTS])
def test_a_planted_fault_is_found_with_no_parameters(tmp_path, rule, fault, tensor):
    found = verdicts(train(tmp_path, **fault))[rule]
    assert (found["status"], found["rank"]) == ("IssuesFound", 0), found
    assert found["tensor"] == tensor or (found["tensor"] and not tensor)
    assert found["step"] >= 0


def test_the_rules_that_need_parameters(tmp_path):
    first, same, other = (train(tmp_path / str(i), seed=i // 2, steps=21) for i in range(3))
    statuses = [verdict(first, "SimilarAcrossRuns", f"other_trial_0={r}") for r in (same, other)]
    assert [each["status"] for each in statuses] == ["IssuesFound", "NoIssuesFound"]
    wild = train(tmp_path / "wild", make_optimizer=partial(optim.Adam, lr=1), steps=21)
    limits = "collection_names=weights", "max_threshold=0.5", "min_threshold=1e-5"
    assert [verdict(r, "TensorVariance", *limits)["step"] for r in (first, wild)] == [None, 10]


def test_a_layer_that_is_trained_later_is_excused_while_it_is_frozen(tmp_path):
    def thaw(step, optimizer):
        optimizer.param_groups[0]["params"][0].requires_grad_(step >= 30)

    found = verdicts(train(tmp_path, before_step=thaw))
    assert {"UnchangedTensor", "WeightUpdateRatio"} <= set(with_status("NoIssuesFound", found))


def test_a_pause_is_a_stall(tmp_path):
    train(tmp_path, steps=9, before_step=lambda step, _: time.sleep(2.5 * (step == 5)))
    assert verdict(tmp_path, "StalledTrainingRule", "threshold=2")["step"] == 4
    assert verdict(tmp_path, "StalledTrainingRule")["status"] == "NoIssuesFound"


HEALTHY = {
    "Adam": (convolutional, optim.Adam, 64),
    "SGD": (convolutional, partial(optim.SGD, lr=0.05), 16),
    "momentum": (perceptron, partial(optim.SGD, lr=0.01, momentum=0.9), 32),
    "RMSprop": (partial(perceptron, nn.Tanh), partial(optim.RMSprop, lr=1e-3), 8),
    "AdamW": (partial(perceptron, depth=4), partial(optim.AdamW, lr=3e-3), 256),
}


@pytest.mark.quick_only("momentum-1000")
@pytest.mark.parametrize("steps", [1000, 3000])
@pytest.mark.parametrize("case", HEALTHY)
def test_no_rule_fires_on_healthy_training(tmp_path, case, steps):
    *makers, batch = HEALTHY[case]
    seed, schedule = (
        steps + list(HEALTHY).index(case),
        {"save_interval": 100, "evaluate_every": 500},
    )
    found = verdicts(train(tmp_path, *makers, seed=seed, steps=steps, batch=batch, **schedule))
    assert not with_status("IssuesFound", found)
    without_data = {"NLPSequenceRatio", "NonFiniteSource", "ReplicaDivergence"}
    of_some_models = {"DeadRelu", "SaturatedActivation", "CheckInputImages"}
    assert without_data <= set(with_status("Error", found)) <= without_data | of_some_models


def run_of_losses(folder, values):
    hook = smd.Hook(folder)
    for value in values:
        hook.record_tensor_value("loss", value)
    hook.close()
    return folder


@pytest.mark.parametrize("seed", range(5))
def test_a_trend_is_told_from_noise_that_is_far_larger(tmp_path, seed):
    noise = np.exp(np.random.default_rng(seed).normal(0, 0.3, 3000))
    for name, trend in ("NoIssuesFound", np.geomspace(1, 0.6, 3000)), ("IssuesFound", 1):
        found = verdict(run_of_losses(tmp_path / name, trend * noise), "LossNotDecreasing")
        assert found["status"] == name


def test_a_value_loss_is_one_of_training(tmp_path):
    hook = smd.Hook(tmp_path)
    for name in "value_loss", "valid_loss":
        hook.save_scalar(name, 1)
    hook.close()
    losses = smd.create_trial(tmp_path)._run.workers[0].losses
    assert {name: phase.name for name, phase in losses} == {
        "scalar/value_loss": "TRAIN",
        "scalar/valid_loss": "EVAL",
    }


def test_an_evaluation_before_training_is_no_flat_loss(tmp_path):
    hook = smd.Hook(tmp_path, save_config=smd.SaveConfig(save_interval=1))
    hook.set_mode(smd.modes.EVAL)
    for _ in range(400):
        hook.record_tensor_value("loss", 2.3)
    assert not rules.LossNotDecreasing(smd.create_trial(tmp_path)).invoke_at_step(398)
    hook.close()


def test_a_criterion_that_serves_two_heads_has_one_trend(tmp_path):
    hook = smd.Hook(tmp_path)
    hook.register_module(model := nn.Linear(1, 1))
    for loss in np.geomspace(1, 0.5, 60):
        model(torch.ones(1))
        for scale in 1, 100:
            hook.record_tensor_value("loss", scale * loss)
    hook.close()
    assert verdict(tmp_path, "LossNotDecreasing")["status"] == "NoIssuesFound"


def test_confusion_judges_the_whole_of_a_sorted_evaluation_and_only_the_last(tmp_path):
    hook = smd.Hook(tmp_path, save_config=smd.SaveConfig(save_interval=1))
    for wrong in 500, 25:
        hook.set_mode(smd.modes.TRAIN)
        hook.save_scalar("rate", 1)
        hook.set_mode(smd.modes.EVAL)
        for label in np.repeat([0, 1], 5):
            hook.save_tensor("labels", np.full(500, label))
            hook.save_tensor("predictions", (np.arange(500) < wrong) ^ label)
    hook.close()
    assert verdict(tmp_path, "Confusion")["status"] == "NoIssuesFound"


def test_a_rule_with_no_data_says_what_it_lacks(tmp_path):
    found = verdicts(run_of_losses(tmp_path, [3, 2, 1]))
    assert set(with_status("NoIssuesFound", found)) == {"ExplodingTensor", "StalledTrainingRule"}
    assert not with_status("IssuesFound", found)
    assert "include the collection gradients" in found["VanishingGradient"]["message"]
    assert list(found["Overfit"]) == ["rule", "status", "step", "rank", "tensor", "message"]


def test_the_command_prints_findings_first_and_refuses_what_is_wrong(tmp_path):
    printed = debug(train(tmp_path / "run", **FROZEN), "--follow")
    assert printed.index("UnchangedTensor, at step 20") < printed.index("Clear: ")
    for arguments, cause in [
        ([tmp_path], "holds no run"),
        ([tmp_path / "run", "--rule", "Overfitt"], "Overfit"),
        ([tmp_path / "run", "--rule", "Overfit", "patients=2"], "patience"),
        ([tmp_path / "run", "--rule", "DeadRelu", "threshold_layer=many"], "must be a number"),
    ]:
        ended = run(RINGFUSE, "debug", *arguments, RINGFUSE_HOME=str(tmp_path / "home"))
        assert (ended.returncode, cause in ended.stderr) == (1, True), ended.stderr


class LargeLoss(Rule):
    def __init__(self, base_trial, limit="1"):
        super().__init__(base_trial)
        self.limit = float(limit)

    def set_required_tensors(self, step):
        self.req_tensors.add("Loss_output", steps=[step], should_match_regex=True)

    def invoke_at_step(self, step):
        return any(each.value(step) > self.limit for each in self.req_tensors.get())


def test_rules_are_invoked_as_in_smdebug(tmp_path, caplog):
    trial = smd.create_trial(train(tmp_path, **FROZEN))
    with pytest.raises(exceptions.RuleEvaluationConditionMet) as raised:
        rules.invoke_rule(LargeLoss(trial), start_step=11, raise_eval_cond=True)
    assert raised.value.step == 20
    rules.invoke_rule(LargeLoss(trial), end_step=11)
    assert caplog.text.count("LargeLoss fired") == 2
    with pytest.raises(exceptions.NoMoreData):
        rules.invoke_rule(LargeLoss(trial, "99"), raise_eval_cond=True)
    action = json.dumps({"name": "email", "endpoint": "x"}).replace('"', '\\"')
    unchanged = rules.UnchangedTensor(trial, "weights", action_str=action)
    unchanged.invoke(10)
    with pytest.raises(exceptions.RuleEvaluationConditionMet, match="No email was sent"):
        unchanged.invoke(20)
