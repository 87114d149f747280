"""`init` where no launcher of Ringfuse's or MPI's has started the process."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ringfuse as rf
from jobs import RINGFUSE, Job, run, succeed, torchrun, unused_port

SUM = "import ringfuse as rf; rf.init(); print(rf.rank(), rf.size(), rf.allreduce(rf.rank() + 1.0))"
POD = {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


def test_the_variables_of_a_pytorchjob_make_one_job():
    # A Slurm step of one task does not make each of them a job of its own.
    shared = {**POD, "MASTER_PORT": str(unused_port()), "SLURM_STEP_NUM_TASKS": "1"}
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(
            lambda rank: succeed(sys.executable, "-c", SUM, **{**shared, "RANK": rank}), "01"
        )
    assert list(outputs) == ["0 2 1.5\n", "1 2 1.5\n"]


@pytest.mark.parametrize(
    ("variables", "prelude", "text"),
    [
        (POD, "sys.modules['torch'] = None", "Install torch, or start the job with `ringfuse run`"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "", "needs MASTER_ADDR and MASTER_PORT too"),
        ({**POD, "RANK": "2"}, "", "RANK must be a number below WORLD_SIZE"),
        ({**POD, "WORLD_SIZE": "two"}, "", "RANK must be a number below WORLD_SIZE"),
    ],
)
def test_a_job_that_cannot_be_joined_says_why(variables, prelude, text):
    assert text in run(sys.executable, "-c", f"import sys\n{prelude}\n{SUM}", **variables).stderr


def test_a_world_of_one_needs_no_store_and_an_inner_launcher_wins():
    assert succeed(sys.executable, "-c", SUM, WORLD_SIZE="1") == "0 1 1.0\n"
    assert "0 1 1.0" in succeed(RINGFUSE, "run", "-np", 1, sys.executable, "-c", SUM, **POD)


LAUNCHERS = {
    "mpirun": dict,
    "tcp": lambda: {"launcher": [RINGFUSE, "run", "--gloo"]},
    "torchrun": torchrun,
}


@pytest.mark.quick_only("mpirun")
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_descendant_is_told_at_once_that_it_cannot_join(launcher):
    def case(rank):
        earlier = dict(os.environ)
        rf.init()
        grandchild = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", SUM]
        told = subprocess.run(grandchild, env=earlier, capture_output=True, text=True)
        assert f"process {os.getpid()} has joined the job as this rank" in told.stderr
        forked = multiprocessing.get_context("fork").Process(target=rf.init)
        forked.start()
        forked.join()
        assert forked.exitcode == 1
        rf.shutdown()
        rf.init()
        return rf.allreduce(1, op=rf.Sum)

    with Job("aa", init=False, **LAUNCHERS[launcher]()) as job:
        assert job.run(case) == [2, 2]


def test_a_rank_may_launch_a_job_of_its_own():
    inner = [RINGFUSE, "run", "--gloo", "-np", "2", sys.executable, "-c", SUM]
    outer = f"import ringfuse, subprocess; ringfuse.init(); subprocess.run({inner}, check=True)"
    assert "1 2 1.5" in succeed(RINGFUSE, "run", "--gloo", "-np", 1, sys.executable, "-c", outer)
