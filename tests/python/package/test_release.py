"""The last release's examples, the samples in its docs and its stored files, taken from git."""

import json
import re
import shutil
import sys

import pytest
import yaml

from job_support import Jobs, write_files
from jobs import DATA, INSTALL_SECONDS, RINGFUSE, ROOT, run, succeed

RELEASE = "6302e9c"
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if run("git", "-C", ROOT, "cat-file", "-e", RELEASE).returncode:
        pytest.skip(f"this checkout's history does not reach the release, {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    succeed("git", "-C", ROOT, "archive", "-o", folder / "all.tar", RELEASE)
    succeed("tar", "-xf", "all.tar", cwd=folder)
    return folder


def launch(*words, ranks=2, options=(), cwd=None):
    command = RINGFUSE, "run", "--gloo", "-np", ranks, *options, sys.executable, *words
    return succeed(*command, cwd=cwd, timeout=INSTALL_SECONDS, **QUIET)


def samples_in(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.full
@pytest.mark.parametrize("name", ["ddp", "elastic", "horovod", "keras", "smdebug", "smdistributed"])
def test_an_example_trains(release, tmp_path, name):
    options = {"elastic": ["--min-np=2"], "smdebug": ["--debug=tensors"]}.get(name, [])
    script = release / f"examples/fashion_mnist_{name}.py"
    output = launch(script, "--epochs=1", "--limit=2000", options=options, cwd=tmp_path)
    assert float(re.findall(r"accuracy (\S+)", output)[-1]) > 0.4


@pytest.mark.full
@pytest.mark.parametrize("name", ["job", "debugger_job"])
def test_an_example_job_completes(release, tmp_path, name):
    request = yaml.safe_load((release / f"examples/fashion_mnist_{name}.yaml").read_text())
    request["HyperParameters"] |= {"epochs": 1, "limit": 2000}
    request.pop("DebugRuleConfigurations", None)  # So short a run may look stuck to them.
    (path := release / "examples/short.json").write_text(json.dumps(request))
    jobs = Jobs(tmp_path, HOME=str(tmp_path), OMPI_MCA_btl_tcp_if_include="lo", **QUIET)
    ended = jobs.command("run", path, timeout=INSTALL_SECONDS)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert list(tmp_path.glob("ringfuse-output/*/output/model.tar.gz"))


@pytest.mark.full
def test_the_cpp_example_builds_and_runs(release, tmp_path):
    package = f"-Dringfuse_DIR={succeed(RINGFUSE, 'cmake-dir').strip()}"
    succeed("cmake", "-S", release / "examples/cpp", "-B", tmp_path, "-GNinja", package)
    succeed("cmake", "--build", tmp_path)
    assert succeed(tmp_path / "average", ranks=4) == "the average is 1.5\n"


# What the pages take for granted.
ARRAYS = "import numpy as np, ringfuse; ringfuse.init(); x = np.ones(2)"
TORCH = """
import torch
model, criterion = torch.nn.Linear(2, 1), torch.nn.MSELoss()
optimizer, loss_of = torch.optim.SGD(model.parameters(), 0.1), criterion
loader = [(torch.ones(3, 2), torch.ones(3, 1))]
"""
KERAS = """
import keras, numpy as np
model, x, y = keras.Sequential([keras.layers.Dense(1)]), np.ones((6, 2)), np.ones((6, 1))
"""
STEP = "loss = criterion(model(loader[0][0]), loader[0][1])"
# A page, the ranks and options to launch, its samples by number amid code of ours, and the output.
SAMPLES = [
    ("README.md", 2, [], [0], ":0.5\n"),
    ("docs/python.md", 3, [], [ARRAYS, 1, 2, "print(gradients.min())"], ":1.0\n"),
    ("docs/timeline.md", 2, [], [ARRAYS, 0, "print(open('timeline.json').read(1))"], ":["),
    ("docs/torch.md", 2, [], [TORCH, 0, STEP, 1, 2, "print('done')"], ":done"),
    ("docs/distributed.md", 2, [], [TORCH, 0, STEP, "loss.backward(); print('done')"], ":done"),
    ("docs/elastic.md", 3, ["--min-np=1"], [0], "rank 1 of 2 starts at step 50"),
    ("docs/tensorflow.md", 2, [], [0, "print(float(loss) < 0.5)"], ":True"),
    ("docs/keras.md", 2, [], [KERAS, 0], "loss: "),
    ("docs/cnn.md", 2, [], [0], "[9 2 1 1 6]"),
]


@pytest.mark.full
@pytest.mark.parametrize(
    ("page", "ranks", "options", "parts", "expected"), SAMPLES, ids=[each[0] for each in SAMPLES]
)
def test_a_pages_samples_run(release, tmp_path, page, ranks, options, parts, expected):
    samples = samples_in(release / page)
    code = "\n".join(samples[part] if isinstance(part, int) else part for part in parts)
    write_files(tmp_path, {"sample.py": code})
    assert expected in launch("sample.py", ranks=ranks, options=options, cwd=tmp_path)


@pytest.mark.full
def test_the_debuggers_samples_save_read_and_judge(release, tmp_path):
    hook, reader = samples_in(release / "docs/debugger.md")
    [rule] = samples_in(release / "docs/debugger-rules.md")
    [config] = samples_in(release / "docs/debugger.md", "json")
    write_files(tmp_path, {"rule.py": rule, "config.json": config})
    training = f"{STEP}; loss.backward()"
    succeed(sys.executable, "-c", f"{TORCH}\n{hook}\n{training}", cwd=tmp_path)
    assert "gradient/Linear_weight [" in succeed(sys.executable, "-c", reader, cwd=tmp_path)
    own = "--rule", "LargeGradient", "source_s3_uri=rule.py", "threshold=0", "--json"
    assert "IssuesFound" in succeed(RINGFUSE, "debug", "tensors", *own, cwd=tmp_path)
    options = "--debug", "again", "--debug-config", "config.json"
    launch("-c", f"{TORCH}\n{training}", ranks=1, options=options, cwd=tmp_path)
    assert (tmp_path / "again/collections/worker_0.json").exists()


@pytest.mark.full
def test_the_launchers_and_the_profilers_samples_run(release, tmp_path):
    [function] = samples_in(release / "docs/launcher.md")
    [settings] = samples_in(release / "docs/launcher.md", "yaml")
    [profiling] = samples_in(release / "docs/profiler.md", "json")
    write_files(tmp_path, {"settings.yaml": settings, "profiling.json": profiling})
    assert succeed(sys.executable, "-c", function, OMPI_MCA_btl_tcp_if_include="lo") == "[0, 3]\n"
    options = "--config-file=settings.yaml", "--profile=run", "--profile-config=profiling.json"
    launch("-c", f"{ARRAYS}; ringfuse.allreduce(x)", options=options, cwd=tmp_path)
    assert "allreduce" in succeed(RINGFUSE, "timeline", "summary", tmp_path / "trace.json").lower()
    assert "Straggler" in succeed(RINGFUSE, "report", tmp_path / "run", "--json")


@pytest.mark.full
def test_the_samples_of_training_jobs_run(release, training_jobs, tmp_path):
    estimator, strategy = samples_in(release / "docs/jobs.md")
    [request] = samples_in(release / "docs/jobs.md", "yaml")
    script = "import os, sys; print(sys.argv[1:], os.environ.get('CACHE'))"
    files = {"train.py": script, "src/train.py": script, "data/file": "", "job.yaml": request}
    write_files(tmp_path, files)
    assert "['--epochs', '3']" in training_jobs.command("run", tmp_path / "job.yaml").stdout
    output = succeed(sys.executable, "-c", estimator, cwd=tmp_path, **training_jobs.variables)
    assert output.endswith("/output/model.tar.gz\n")
    code = {"train.py": script, "own.py": strategy, "cache.py": "import time; time.sleep(600)"}
    assert "] 127.0.0.1:" in training_jobs.run(code, distribution={"custom": "own:with_a_cache"})


def test_its_stored_files_are_as_it_left_them(release):
    """Other tests open these."""
    stored = [path for path in (release / "tests/python/data").rglob("*") if path.is_file()]
    assert stored
    for path in stored:
        assert (
            DATA / path.relative_to(release / "tests/python/data")
        ).read_bytes() == path.read_bytes()


def test_a_timeline_of_format_1_opens():
    summary = succeed(RINGFUSE, "timeline", "summary", DATA / "timeline-1.json")
    assert all(word in summary for word in ("forward", "loss", "SHM_ALLREDUCE"))


def test_a_job_record_of_format_1_opens(training_jobs):
    shutil.copytree(DATA / "job-1", training_jobs.home / "jobs/job-1")
    training_jobs.name = "job-1"
    described = training_jobs.describe()
    assert (described["TrainingJobStatus"], described["HyperParameters"]["epochs"]) == (
        "Completed",
        "3",
    )
    assert "--epochs 3" in training_jobs.command("logs", "job-1").stdout
    assert "job-1" in training_jobs.command("list").stdout


@pytest.mark.full
def test_todays_tutorial_holds(tmp_path):
    [script] = samples_in(ROOT / "docs/tutorial.md")
    write_files(tmp_path, {"train.py": script})
    alone = succeed(sys.executable, "train.py", cwd=tmp_path)
    together = launch("train.py", options=["--timeline-filename=timeline.json"], cwd=tmp_path)
    assert float(together.split()[-1]) == pytest.approx(float(alone.split()[-1]), abs=2e-4)
    assert "backward" in succeed(RINGFUSE, "timeline", "summary", tmp_path / "timeline.json")
