"""What can go wrong before a job has begun, and how Slurm's tasks become ranks."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import ringfuse as rf
from clusters import SUM, told
from job_support import eventually
from jobs import RINGFUSE, TIMEOUT, environment, run
from ringfuse._launch import slurm
from test_launcher import both

PYTHON = sys.executable, "-c"
ONE_SLEEPS = "import os, time, ringfuse as rf; time.sleep(600 * int(os.environ['RANK'])); rf.init()"


def task(home, number, size, *program):
    """As plain srun starts it."""
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(size)}
    variables = environment(**step, SLURM_PROCID=str(number), RINGFUSE_HOME=str(home))
    options = {
        "env": variables,
        "text": True,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    return subprocess.Popen(program or SUM.split(), **options)


def test_the_tasks_of_a_plain_srun_meet_in_a_private_folder(tmp_path):
    first = task(tmp_path, 2, 3)
    eventually(lambda: list(tmp_path.glob("rendezvous/*/*")))
    [folder] = tmp_path.glob("rendezvous/*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    tasks = task(tmp_path, 0, 3), task(tmp_path, 1, 3), first
    printed = "".join(each.communicate(timeout=TIMEOUT)[0] for each in tasks)
    assert [transport for _, transport in told(printed)] == ["tcp"] * 3
    assert not folder.exists()


def test_with_no_home_they_are_told_to_use_pmix():
    assert "`srun --mpi=pmix`" in task(os.devnull, 0, 2).communicate(timeout=TIMEOUT)[0]


@pytest.mark.parametrize(
    ("tasks", "size", "slots"),
    [
        ("2(x2),1", 5, [2, 2, 1]),
        ("1(x3)", 8, [3, 3, 2]),
        ("4,1,1", 3, [1, 1, 1]),
        ("4,1,1", 12, [8, 2, 2]),
    ],
)
def test_ranks_are_spread_as_the_tasks_are(monkeypatch, tasks, size, slots):
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", tasks)
    monkeypatch.setattr(slurm, "nodes", lambda: list("abc"))
    assert slurm.spread(size, slurm.allocated_tasks()) == list(zip("abc", slots))


def test_an_allocation_with_no_scontrol_says_what_to_do(tmp_path):
    allocation = {"SLURM_JOB_NODELIST": "a[1-2]", "SLURM_TASKS_PER_NODE": "1(x2)"}
    ended = run(RINGFUSE, "run", "true", PATH=str(tmp_path), **allocation)
    assert "name the hosts, as in -H localhost:N" in ended.stderr


@both
def test_no_wait_in_init_is_without_a_deadline(controller):
    ended = run(
        RINGFUSE,
        "run",
        controller,
        "-np",
        2,
        *PYTHON,
        ONE_SLEEPS,
        RINGFUSE_INIT_TIMEOUT_SECONDS="1",
    )
    assert "not all ranks called init within 1 s" in ended.stderr.partition("ringfuse run: ")[2]


@pytest.mark.quick_only("--min-np=1-worker")
@pytest.mark.parametrize(("kind", "word"), [("--mpi", "rank"), ("--min-np=1", "worker")])
def test_one_that_freezes_before_init_is_named(kind, word):
    program = "import os, ringfuse as rf\n"
    program += (
        "if '1' in (os.getenv('RANK'), os.getenv('HOROVOD_LOCAL_RANK')): os.kill(os.getpid(), 19)\n"
    )
    command = RINGFUSE, "run", kind, "-np", "2", *PYTHON, f"{program}rf.init()"
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as job:
        line = job.stderr.readline()
        job.terminate()
    assert f"none has come from {word} 1 on " in line


@both
def test_ranks_of_different_releases_refuse_each_other_by_name(tmp_path, controller):
    library = Path(
        shutil.copytree(Path(rf.__file__).parent, tmp_path / "ringfuse"), "lib/libringfuse.so"
    )
    other = rf.__version__.replace("0", "9")
    library.write_bytes(library.read_bytes().replace(rf.__version__.encode(), other.encode()))
    program = f"import os, sys; sys.path[:0] = [{str(tmp_path)!r}] * int(os.environ['RANK'])\n"
    ended = run(
        RINGFUSE, "run", controller, "-np", 2, *PYTHON, f"{program}import ringfuse; ringfuse.init()"
    )
    assert f"rank 0 has {rf.__version__}; rank 1 has {other}" in ended.stderr


SETS = """
import itertools, os, resource, sys, ringfuse as rf
rf.init()
if rf.rank() == 0:
    limit = len(os.listdir("/proc/self/fd")) + int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
for ranks in [*itertools.combinations(range(4), 2), *itertools.combinations(range(4), 3)]:
    rf.add_process_set(ranks)
"""


@pytest.mark.quick_only("4", "5")
@pytest.mark.parametrize("spare", range(2, 9))
def test_process_sets_that_use_up_the_descriptors_say_so(spare):
    ended = run(RINGFUSE, "run", "--gloo", "-np", 4, *PYTHON, SETS, spare, timeout=45)
    assert ended.returncode == 1
    assert "`ulimit -n`" in ended.stderr
