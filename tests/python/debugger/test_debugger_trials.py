"""What a hook stores, and what a trial reads back: schedules, reductions, S3 and damaged runs."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import smdebug
import smdebug.pytorch as smd
import torch
from smdebug import exceptions, modes
from smdebug.trials import StepState, create_trial
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from debugger_support import REDUCTIONS, config_of, verdict
from job_support import eventually
from jobs import DATA, RINGFUSE, environment, needs_root, run, succeed, unused_port
from ringfuse.debugger import _format, _tensors
from ringfuse.debugger._record import files
from s3_server import settings_for

EVERY_STEP = smd.SaveConfig(save_interval=1)


def write(folder, steps=5, value=lambda step: np.full(3, step), **options):
    hook = smd.Hook(folder, **{"save_config": EVERY_STEP, **options})
    for step in range(steps):
        hook.save_tensor("x", value(step))
    hook.close()
    return create_trial(folder)


def test_the_alias_has_a_version():
    assert smdebug.__version__ == "1.0.34"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [0]),
        ({"save_interval": 4}, [0, 4, 8]),
        ({"save_interval": 4, "start_step": 1, "end_step": 8}, [4]),
        ({"save_interval": 5, "save_steps": [1, 7], "end_step": 6}, [0, 1, 5, 7]),
    ],
)
def test_the_schedule_counts_from_zero_and_listed_steps_add_to_it(tmp_path, config, expected):
    trial = write(tmp_path, 11, save_config=smd.SaveConfig(**config))
    assert {s: v[0] for s, v in trial.tensor("x").values().items()} == {s: s for s in expected}


def test_each_mode_has_its_own_steps_and_the_narrowest_setting_wins(tmp_path):
    config = config_of(save_interval="2", **{"eval.save_interval": "3"})
    config["LocalPath"] = str(tmp_path / "run")
    config["CollectionConfigurations"] = [
        {"CollectionName": "a", "CollectionParameters": None},
        {"CollectionName": "b", "CollectionParameters": {"save_interval": "4"}},
        {"CollectionName": "c", "CollectionParameters": {"train.save_interval": "5"}},
    ]
    (tmp_path / "config").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    hook = smd.get_hook(tmp_path / "config", create_if_not_exists=True)
    assert smd.get_hook() is hook
    for mode in modes.TRAIN, modes.EVAL:
        hook.set_mode(mode)
        for step in range(7):
            for name in "abc":
                hook.save_tensor(name, step, name)
    hook.close()
    trial = create_trial(tmp_path / "run")
    steps = {m: [trial.tensor(name).steps(m) for name in "abc"] for m in trial.modes()}
    assert steps == {
        modes.TRAIN: [[0, 2, 4, 6], [0, 4], [0, 5]],
        modes.EVAL: [[0, 3, 6], [0, 4], [0, 3, 6]],
    }
    assert (trial.mode(10), trial.mode_step(10)) == (modes.EVAL, 3)
    assert trial.global_step(modes.EVAL, 4) == 11
    assert trial.tensor("a").prev_steps(5, 2, modes.TRAIN) == [2, 4]
    assert trial.tensor_names(step=5) == trial.tensor_names(collection="c") == ["c"]
    assert trial.tensor_names(regex="[ab]") == ["a", "b"]
    assert trial.collection("b").tensor_names == {"b"}
    assert create_trial(tmp_path / "run", range_steps=(2, 6)).steps() == [2, 4, 5]
    assert smd.get_hook() is None


VALUES = {
    "float32": lambda x: x.float(),
    "transposed": lambda x: x.t(),
    "strided": lambda x: x.half()[::2, 1:],
    "bfloat16": lambda x: x.bfloat16(),
    "whole": lambda x: (2 * x).long(),
    "flags": lambda x: x > 0,
    "sparse": lambda x: x.relu().to_sparse(),
    "scalar": lambda x: x[0, 0],
    "infinite": lambda x: x.index_fill(0, torch.tensor(1), -torch.inf),
    "nan": lambda x: x.index_fill(0, torch.tensor(1), torch.nan),
}


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("config", [None, smd.ReductionConfig(["mean"], abs_norms=["l2"])])
def test_reductions_are_numpys(tmp_path, kind, config):
    value = VALUES[kind](torch.from_numpy(np.random.default_rng(0).normal(size=(9, 7))))
    tensor = write(tmp_path, 1, lambda _: value, reduction_config=config).tensor("x")
    exact = value.to_dense().double().numpy()
    assert tensor.shape(0) == exact.shape
    for name, oracle in REDUCTIONS.items():
        for of_magnitudes in False, True:
            with np.errstate(invalid="ignore"):
                expected = oracle(np.abs(exact) if of_magnitudes else exact)
            got = tensor.reduction_value(0, name, abs=of_magnitudes)
            assert got == pytest.approx(expected, 1e-12, 1e-12, nan_ok=True), name
    if config:
        assert set(tensor.reduction_values(0)) == {("mean", False), ("l2", True)}
        with pytest.raises(exceptions.TensorUnavailableForStep, match="reduction_value"):
            tensor.value(0)
    else:
        np.testing.assert_array_equal(tensor.value(0), exact)


def test_the_reductions_for_a_gpu_agree_with_the_kernel():
    value = torch.from_numpy(np.random.default_rng(0).normal(size=(9, 7)).round(1))
    kernel = _format.STATISTICS.unpack(_tensors.statistics_of(value))
    assert _tensors._Torch().statistics(value) == pytest.approx(kernel)


def test_scalars_are_saved_whatever_the_schedule_and_reach_tensorboard(tmp_path):
    hook = smd.Hook(tmp_path, export_tensorboard=True, save_config=smd.SaveConfig(save_interval=2))
    hook.set_mode(modes.TRAIN)
    for step in range(3):
        hook.save_scalar("rate", torch.tensor([step / 2]))
        hook.save_tensor("x", np.arange(100.0) + step)
    with pytest.raises(TypeError, match="one real number"):
        hook.save_scalar("rate", [1, 2])
    hook.close()
    assert create_trial(tmp_path).tensor("scalar/rate").values() == {0: [0], 1: [0.5], 2: [1]}
    events = EventAccumulator(str(tmp_path / "tensorboard/train"), {"histograms": 0}).Reload()
    assert [(e.step, e.value) for e in events.Scalars("scalar/rate")] == [(0, 0), (1, 0.5), (2, 1)]
    last = events.Histograms("x")[1].histogram_value
    assert (last.min, last.max, last.num, sum(last.bucket)) == (2, 101, 100, 100)


def test_what_is_missing_has_its_own_error(tmp_path, capsys):
    trial = write(tmp_path, 5, save_config=smd.SaveConfig(save_interval=2))
    tensor = trial.tensor("x")
    for error, call in [
        (exceptions.TensorUnavailable, lambda: trial.tensor("y")),
        (exceptions.StepUnavailable, lambda: tensor.value(1)),
        (exceptions.StepUnavailable, lambda: trial.wait_for_steps([3])),
        (exceptions.NoMoreData, lambda: trial.wait_for_steps([6])),
        (exceptions.InvalidWorker, lambda: tensor.value(0, worker="worker_1")),
        (ValueError, lambda: trial.tensor_names(regex="x", collection="default")),
        (ValueError, lambda: smd.Hook(tmp_path)),
    ]:
        with pytest.raises(error):
            call()
    assert write(tmp_path / "text", 3, lambda step: "text" if step else 1).steps() == [0]
    assert capsys.readouterr().err.count("cannot save x") == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "must be an object"),
        (" " * 2_000_000, "larger than 1 MiB"),
        (json.dumps(config_of(save_intervall="1")), "save_interval"),
        (json.dumps(config_of(save_interval="0")), "at least 1"),
        (json.dumps(config_of(reductions="mean,abs_mxa")), "max"),
        (json.dumps(config_of(include_regex="(")), "no regular expression"),
        (json.dumps(config_of(include_workers="some")), '"one" or "all"'),
        ('{"CollectionConfigurations": [{}]}', "CollectionName"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    with pytest.raises(ValueError, match=cause):
        smd.Hook.create_from_json_file(tmp_path / "config")


def test_a_built_in_collection_is_known_in_any_case(tmp_path):
    config = {**config_of(" Gradients ", "Mine"), "LocalPath": str(tmp_path / "run")}
    (tmp_path / "config").write_text(json.dumps(config))
    smd.Hook.create_from_json_file(tmp_path / "config").save_scalar("x", 1)
    smd.get_hook().close()
    assert create_trial(tmp_path / "run").collections().keys() >= {"gradients", "Mine"}


def test_a_hook_that_is_off_writes_nothing(tmp_path, monkeypatch):
    assert smd.get_hook(tmp_path / "absent", create_if_not_exists=True) is None
    for value, dry_run in ("1", True), ("false", False):
        monkeypatch.setenv("USE_SMDEBUG", value)
        hook = smd.Hook(tmp_path, dry_run=dry_run)
        hook.save_scalar("x", 1)
        assert smd.get_hook() is (hook if dry_run else None)
        hook.close()
    assert not list(tmp_path.iterdir())


def test_a_run_goes_on_in_new_files(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_INDEX_BYTES", 500)
    monkeypatch.setattr(files, "_EVENTS_BYTES", 100)
    values = write(tmp_path, 50).tensor("x").values()
    assert [value[0] for value in values.values()] == list(range(50))
    assert min(len(list(tmp_path.glob(f"{kind}/*/*/*"))) for kind in ("index", "events")) > 5


@pytest.mark.parametrize("kind", ["index", "events"])
def test_a_run_cut_at_any_byte_gives_only_whole_steps(tmp_path, kind):
    write(tmp_path)
    [path] = tmp_path.glob(f"{kind}/*/*/*")
    whole, counts = path.read_bytes(), []
    for length in [*range(0, len(whole), 7), len(whole)]:
        path.write_bytes(whole[:length])
        trial = create_trial(tmp_path)
        assert all((trial.tensor("x").value(step) == step).all() for step in trial.steps())
        counts.append(len(trial.steps()))
    assert counts == sorted(counts)
    assert set(counts) == set(range(6))


def test_a_stored_run_of_format_1_opens(tmp_path):
    trial = create_trial(shutil.copytree(DATA / "debugger-run-1", tmp_path / "run"))
    assert trial.tensor("x").value(2, modes.TRAIN).tolist() == [[2, 3, 4], [5, 6, 7]]
    assert trial.tensor("y").reduction_value(2, "max", abs=True) == 7
    assert verdict(trial.path, "ExplodingTensor")["step"] == 1
    header = tmp_path / "run/collections/worker_0.json"
    header.write_text(header.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="has format 2"):
        create_trial(trial.path)


# It needs no framework, and so starts at once. It takes a step for each line that it reads.
WRITER = """
import sys, numpy, smdebug
from ringfuse.debugger._record.hook import BaseHook
hook = BaseHook(sys.argv[1], save_config=smdebug.SaveConfig(save_interval=1))
for step, line in enumerate(sys.stdin):
    hook.save_tensor("x", numpy.full(int(line), step))
print("trained")
"""


@pytest.mark.quick_only("False-disk", "True-s3")
@pytest.mark.parametrize("store", ["disk", "s3"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_trial_follows_a_live_run_and_opens_a_killed_one(request, tmp_path, store, is_killed):
    uri = str(tmp_path / "run")
    if store == "s3":
        request.getfixturevalue("s3")
        uri = f"s3://demo/live-{is_killed}"
    command = sys.executable, "-c", WRITER, uri
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=environment()) as writer:
        writer.stdin.write(b"2\n2\n")
        trial = create_trial(uri)
        trial.wait_for_steps([0])
        assert trial.has_passed_step(2) is StepState.NOT_YET_AVAILABLE
        with pytest.raises(exceptions.StepNotYetAvailable):
            trial.tensor("x").value(2)
        threading.Timer(0.1, writer.stdin.write, [b"2\n2\n"]).start()
        trial.wait_for_steps([2])
        assert trial.tensor("x").value(2).tolist() == [2, 2]
        if is_killed:
            writer.send_signal(signal.SIGKILL)
    assert eventually(lambda: is_killed or trial.loaded_all_steps)
    assert trial.steps() == create_trial(uri).steps() == list(range(3 if is_killed else 4))


# It dies so many seconds after its steps are on the local disk.
DYING_WRITER = """
import os, sys, time, numpy, smdebug
from ringfuse.debugger._record.hook import BaseHook
hook = BaseHook(sys.argv[1], save_config=smdebug.SaveConfig(save_interval=1))
for step in range(5):
    hook.save_tensor("x", numpy.full(2, step))
hook._recorder.flush()
time.sleep(int(sys.argv[2]))
os.kill(os.getpid(), 9)
"""


def run_dying_writer(uri, seconds, grace, **variables):
    launch = RINGFUSE, "run", "--gloo", "-np", 1, "--stop-grace-seconds", grace
    ended = run(*launch, sys.executable, "-c", DYING_WRITER, uri, seconds, **variables)
    assert ended.returncode == 128 + signal.SIGKILL, ended.stderr
    return ended.stderr


def test_the_launcher_lets_a_killed_rank_s_steps_reach_s3(s3, tmp_path):
    run_dying_writer("s3://demo/dying", 0, 60, TMPDIR=str(tmp_path))
    assert not list(tmp_path.glob("ringfuse-upload-*"))
    assert create_trial("s3://demo/dying").steps() == list(range(4))


@pytest.mark.full
def test_a_store_that_outlasts_the_grace_period_leaves_the_steps_in_a_named_folder(tmp_path):
    is_writing, has_ended = threading.Event(), threading.Event()

    class StuckStore(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

        def do_POST(self):
            is_writing.set()
            has_ended.wait()

    with ThreadingHTTPServer(("127.0.0.1", 0), StuckStore) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = settings_for(f"http://127.0.0.1:{server.server_port}")
        try:  # By its death the uploader is stuck in a pass.
            printed = run_dying_writer("s3://demo/stuck", 4, 10, **settings, TMPDIR=str(tmp_path))
        finally:
            has_ended.set()
            server.shutdown()
    assert is_writing.is_set()
    [folder] = tmp_path.glob("ringfuse-upload-*")
    assert f"it stays in {folder}" in printed
    assert create_trial(str(folder)).steps() == list(range(4))


def test_a_full_disk_gives_one_warning_and_training_goes_on(tmp_path):
    needs_root()
    script = 'mount -t tmpfs -o size=64k none "$2" && yes 4000 | head -500 | "$0" -c "$1" "$2"'
    ended = run("unshare", "--mount", "sh", "-c", script, sys.executable, WRITER, tmp_path)
    assert (ended.returncode, ended.stdout) == (0, "trained\n")
    [warning] = ended.stderr.splitlines()
    assert "No space left" in warning


def test_a_dead_store_gives_one_warning_and_the_run_stays_on_disk(tmp_path, s3_server):
    dead = {k: v for k, v in s3_server.settings.items() if "ENDPOINT" not in k}
    dead |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{unused_port()}", "AWS_MAX_ATTEMPTS": "1"}
    script = 'yes 3 | head -5 | "$0" -c "$1" s3://demo/dead 2>&1'
    printed = succeed("sh", "-c", script, sys.executable, WRITER, **dead, TMPDIR=str(tmp_path))
    assert printed.count("\n") == 2, printed
    [warning] = set(printed.splitlines()) - {"trained"}
    assert create_trial(warning.rpartition(" stays in ")[2]).steps() == list(range(5))


@pytest.mark.parametrize("flag", ["--debug", "--profile"])
def test_a_store_that_never_answers_holds_up_neither_end_of_a_launch(tmp_path, flag):
    launcher = (
        "import runpy; from ringfuse._storage import runs; runs._SECONDS_TO_ANSWER = 0.5; "
        "runpy.run_module('ringfuse', run_name='__main__')"
    )
    command = sys.executable, "-c", launcher, "run", "--gloo", "-np", 1, flag, "s3://demo/silent"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings = settings_for(f"http://127.0.0.1:{silent.getsockname()[1]}")
        # The retries of one request take longer than this.
        printed = succeed(*command, "echo", "trained", timeout=60, **settings, TMPDIR=str(tmp_path))
    assert "trained" in printed
