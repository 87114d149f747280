"""What a user is told after a usual slip."""

import argparse

import numpy as np
import pytest

import ringfuse as rf
from jobs import RINGFUSE, on_ranks, run, succeed
from ringfuse import _cli
from ringfuse._cli import run as run_command
from ringfuse._cli.doctor import machine as doctor


@pytest.mark.parametrize(
    ("name", "mode", "advice"),
    [
        ("train.py", 0o644, "as in `python train.py`"),
        ("train.sh", 0o644, "run `chmod +x ./train.sh`, and give it as ./train.sh"),
        ("train.sh", 0o755, "not on the PATH, so give it as ./train.sh"),
    ],
)
def test_a_script_that_cannot_run_by_itself(tmp_path, name, mode, advice):
    (tmp_path / name).touch(mode)
    ended = run(RINGFUSE, "run", "--gloo", "-np", 1, name, cwd=tmp_path)
    assert (ended.returncode, ended.stderr.endswith(f"{advice}\n")) == (127, True), ended.stderr


@pytest.mark.parametrize("command", ["report", "debug", "tensorboard"])
def test_a_name_that_is_neither_a_folder_nor_a_job(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RINGFUSE_HOME", str(tmp_path))
    assert _cli.main([command, "nosuch"]) == 1
    assert f"no folder nosuch in {tmp_path}, and no job" in capsys.readouterr().err


def undescribed(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from undescribed(each)
        elif not action.help:
            yield f"{parser.prog} {action.option_strings or action.dest}"


@pytest.mark.parametrize("name", _cli._COMMANDS)
def test_every_option_is_described(name):
    parser = run_command._make_parser("run") if name == "run" else _cli._make_parser(name)
    assert list(undescribed(parser)) == []


@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_doctor_advises_a_driver_only_for_a_gpu(has_gpu, monkeypatch):
    idle = doctor.Check("gpus", "absent", "no driver", "install one")
    monkeypatch.setattr(doctor, "has_nvidia_gpu", lambda: has_gpu)
    monkeypatch.setattr(doctor, "_examine_gpus", lambda: [idle])
    found = next(check for check in doctor.examine() if check.name == "gpus")
    no_gpu = ("this machine has no NVIDIA GPU", None)
    assert (found.detail, found.fix) == (("no driver", "install one") if has_gpu else no_gpu)


def test_a_log_of_training_under_mpirun_has_no_escape_codes():
    output = succeed(RINGFUSE, "cnn", "--synthetic", "--epochs=1", ranks=1, TERM="xterm")
    assert "test accuracy" in output
    assert "\x1b" not in output


CALLS = {
    "blocking": lambda x: rf.allreduce(x),
    "in place": lambda x: rf.allreduce_(x),
    "asynchronous": lambda x: rf.allreduce_async(x),
    "grouped": lambda x: rf.grouped_allreduce([x]),
    "broadcast": lambda x: rf.broadcast_async(x, 0),
    "allgather": lambda x: rf.allgather(x),
}


@pytest.mark.parametrize("form", CALLS)
@on_ranks("pair")
def test_an_unnamed_operations_error_says_where_it_was_called(rank, form):
    with pytest.raises(rf.MismatchError) as caught:
        rf.synchronize(CALLS[form](np.ones((1, 1 + rank))))
    line = CALLS[form].__code__.co_firstlineno
    assert str(caught.value).endswith(f" (called at test_messages.py:{line})")
