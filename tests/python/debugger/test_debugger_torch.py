"""The debugger on PyTorch. The oracle is the same training with no debugger."""

import copy
import functools
import json
import pickle
import sys

import pytest
import smdebug.pytorch as smd
import torch
from smdebug import modes
from torch import nn
from torch.utils.checkpoint import checkpoint

from debugger_support import assert_saved, config_of, verdicts, with_status
from jobs import RINGFUSE, SCRIPTS, run
from torch_debug_script import Net, train

EVERY_STEP = smd.SaveConfig(save_interval=1)


@pytest.fixture
def hook(tmp_path):
    yield (hook := smd.Hook(tmp_path, save_config=EVERY_STEP, save_all=True))
    hook.close()


def hooked(hook, model=None, loss=None):
    hook.register_module(model)
    hook.register_loss(loss)


def test_a_hook_saves_the_frameworks_own_values_and_changes_none(hook):
    expected = train()
    again = train(functools.partial(hooked, hook), lambda name: hook.set_mode(modes[name]))
    torch.testing.assert_close(again, expected, rtol=0, atol=0)
    hook.close()
    trial = smd.create_trial(hook.out_dir)
    assert_saved(trial, expected)
    assert (trial.steps(modes.TRAIN), trial.steps(modes.EVAL)) == ([0, 1, 2, 3], [0])
    assert not trial.tensor_names(mode=modes.EVAL, collection="gradients")
    assert trial.tensor_names(collection="weights") == ["Net_fc1.weight", "Net_fc2.weight"]
    assert trial.tensor_names(collection="losses") == ["CrossEntropyLoss_output_0"]


def test_by_default_it_saves_only_the_loss(tmp_path):
    hook = smd.Hook(tmp_path)
    train(functools.partial(hooked, hook))
    hook.close()
    trial = smd.create_trial(tmp_path)
    assert (trial.tensor_names(), trial.steps()) == (["CrossEntropyLoss_output_0"], [0])
    assert trial.modes() == []


def test_a_functional_loss_is_recorded_by_the_script(hook):
    hook.register_hook(model := Net())
    losses = {}
    for step in range(3):
        losses[step] = model(torch.ones(2, 4)).sum()
        hook.record_tensor_value("nll_loss", losses[step])
    saved = smd.create_trial(hook.out_dir).tensor("nll_loss_output_0").values()
    assert saved == {step: losses[step].item() for step in range(2)}  # The last is still open.


def test_a_hooked_model_can_be_pickled_copied_and_compiled(hook):
    hook.register_module(model := Net().eval())
    expected = model(inputs := torch.randn(2, 4))
    pickled = pickle.dumps(model)
    assert b"ringfuse" not in pickled
    copies = pickle.loads(pickled), copy.deepcopy(model)
    for each in copies:
        assert torch.equal(each(inputs), expected)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        model.train().zero_grad()
        compiled(inputs).sum().backward()
    hook.close()
    trial = smd.create_trial(hook.out_dir)
    assert trial.steps() == [0, 1, 2]
    assert_saved(trial, {("gradient/Net_fc1.weight", 2): model.fc1.weight.grad})


def test_a_part_that_checkpointing_runs_again_is_no_new_step(hook):
    class Thrifty(Net):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs, use_reentrant=False)

    hook.register_module(model := Thrifty())
    model(torch.randn(2, 4)).sum().backward()
    hook.close()
    trial = smd.create_trial(hook.out_dir)
    assert trial.steps() == [0]
    assert_saved(trial, {("gradient/Thrifty_fc1.weight", 0): model.fc1.weight.grad})


def test_an_error_in_the_model_is_the_scripts_own(hook):
    hook.register_module(model := Net())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.ones(2, 9))
    model(inputs := torch.ones(2, 4))
    hook.close()
    assert_saved(smd.create_trial(hook.out_dir), {("Net_input_0", 1): inputs})
    assert not nn.modules.module._global_forward_hooks


def test_a_hooked_model_can_be_exported_and_is_still_followed(hook, tmp_path):
    hook.register_module(model := nn.Linear(2, 2))
    exported = torch.export.export(model, (ones := torch.ones(1, 2),), strict=True)
    assert torch.equal(exported.module()(ones), model(ones))
    hook.close()
    assert smd.create_trial(tmp_path).steps() == [0]


def test_a_model_in_a_loaders_worker_leaves_the_run_alone(hook, tmp_path):
    hook.register_module(model := Net())

    def collate(rows):
        model(inputs := torch.stack(rows))
        smd.get_hook()._recorder.flush()
        return inputs

    rows = list(torch.ones(2, 4))
    options = {"num_workers": 1, "collate_fn": collate, "multiprocessing_context": "fork"}
    assert len(list(torch.utils.data.DataLoader(rows, **options))) == 2
    assert not list(tmp_path.iterdir())


def test_a_script_that_never_mentions_it_is_captured_on_every_rank(tmp_path):
    config = config_of(save_interval="1", save_all="true", include_workers="all")
    (tmp_path / "config").write_text(json.dumps(config))
    launch = RINGFUSE, "run", "--mpi", "-np", 2, "--debug", "run", "--debug-config", "config"
    ended = run(*launch, sys.executable, SCRIPTS / "torch_debug_script.py", cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    trial = smd.create_trial(tmp_path / "run")
    assert trial.loaded_all_steps
    assert trial.modes() == [modes.TRAIN, modes.EVAL]
    for rank, worker in zip((0, 1), trial.workers()):
        expected = train(seed=rank)
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=0, atol=0)
        assert_saved(trial, expected, worker=worker)
    assert "ReplicaDivergence" in with_status("IssuesFound", verdicts(trial.path))
    again = run(*launch, "true", cwd=tmp_path)
    assert again.returncode != 0
    assert "already holds a finished run" in again.stderr
