"""No setting of the debugger's or the profiler's vanishes."""

import numpy as np
import pytest

from ringfuse._cli._verdicts import chosen_rules
from ringfuse.debugger._record.hook import BaseHook
from ringfuse.debugger.rules._actions import parse_actions
from ringfuse.debugger.trials import create_trial
from ringfuse.profiler._config import parse as parse_profiler_config


def collections(*names):
    listed = ", ".join(f'{{"CollectionName": "{name}"}}' for name in names)
    return f'{{"CollectionConfigurations": [{listed}]}}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"HookParameters": {"save_interval": 1, "save_interval": 2}}', "save_interval is given"),
        (collections("weights", "Weights"), "collection weights is given twice"),
        (collections("gradiants"), "no collection 'gradiants'; the nearest is gradients"),
        (collections("loss"), "the nearest is losses"),
    ],
)
def test_in_the_debuggers_config(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        BaseHook.create_from_json_file(tmp_path / "config.json")


def test_in_a_hooks_collections(tmp_path, capsys):
    for name in "weigths", "Weights":
        with pytest.raises(ValueError, match="the nearest is weights"):
            BaseHook(tmp_path, include_collections=[name])
    hook = BaseHook(tmp_path, include_collections=["layer1", "activations"])
    hook.save_tensor("x", np.ones(2), "layer1")
    hook.close()
    assert create_trial(str(tmp_path)).tensor_names(collection="layer1") == ["x"]
    [line] = capsys.readouterr().err.splitlines()
    assert "the collection activations has no pattern, and saved nothing" in line


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ('{"StartStep": 1, "StartStep": 2}', "StartStep is given twice"),
        ({"StartStep": 1, "startstep": 2}, "StartStep is given twice"),
        ({"Duration": 1, "DurationInSeconds": 2}, "that differ"),
    ],
)
def test_in_the_profilers_config(window, message):
    with pytest.raises(ValueError, match=message):
        parse_profiler_config({"ProfilingParameters": {"DetailedProfilingConfig": window}})


def test_in_a_rules_parameters():
    with pytest.raises(ValueError, match="threshold is given twice"):
        chosen_rules([["VanishingGradient", "threshold=1", "threshold=2"]])
    with pytest.raises(ValueError, match="name is given twice"):
        parse_actions('{"name": "stoptraining", "name": "email"}')
