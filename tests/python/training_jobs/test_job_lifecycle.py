"""How a training job ends: by itself, by a stop, by an error, or by a fault around it."""

import os
import re
import signal
import subprocess

import psutil
import pytest

from job_support import MPI, eventually
from jobs import RINGFUSE, environment, is_gone

TORCH = {"torch_distributed": {"enabled": True}}

SAVES_WHEN_TOLD = """
    import os, signal, sys, time
    host = os.environ["SM_CURRENT_HOST"]
    def save(*_):
        time.sleep(float(os.environ.get("DELAY", 0)) * (host == "algo-2"))
        open(f"/opt/ml/model/{host}", "w").write("saved")
        sys.exit(int(os.environ.get("STATUS", 0)))
    signal.signal(signal.SIGTERM, save)
    if os.environ.get("JOINS"):
        import ringfuse
        ringfuse.init()
    print("ready", os.getpid())
    time.sleep(600)
"""
SAVED = {"algo-1": "saved", "algo-2": "saved"}


def pids_in(log):
    return [int(pid) for pid in re.findall(r"ready (\d+)", log)]


def phases_of(description):
    return [each["Status"] for each in description["SecondaryStatusTransitions"]]


def test_at_the_time_limit_the_handler_runs_and_its_files_are_kept(training_jobs):
    training_jobs.run(
        SAVES_WHEN_TOLD, 2, StoppingCondition={"MaxRuntimeInSeconds": 5}, ending="Stopped"
    )
    assert training_jobs.stored() == SAVED
    assert phases_of(training_jobs.describe()) == [
        *("Starting", "Downloading", "Training", "Stopping", "Uploading", "MaxRuntimeExceeded")
    ]


@pytest.mark.quick_only("train.sh-variables0")
@pytest.mark.parametrize(
    ("program", "variables"),
    [("train.sh", {"DELAY": "2"}), ("train.py", {"DELAY": "7", "STATUS": "1", "JOINS": "1"})],
)
def test_a_stop_waits_for_the_slowest_rank(training_jobs, program, variables):
    files = {program: "python train.py; echo done\n", "train.py": SAVES_WHEN_TOLD}
    training_jobs.start(files, 2, distribution=MPI, Environment=variables)
    training_jobs.await_log("ready", 2)
    assert training_jobs.command("stop", training_jobs.name).returncode == 0
    assert training_jobs.describe()["TrainingJobStatus"] in ("Stopping", "Stopped")
    ended = training_jobs.wait()
    assert (ended["TrainingJobStatus"], ended["SecondaryStatus"]) == ("Stopped", "Stopped")
    assert training_jobs.stored() == SAVED
    assert "has ended already" in training_jobs.command("stop", training_jobs.name).stderr


def test_after_the_grace_period_a_script_is_killed(training_jobs):
    training_jobs.variables["RINGFUSE_STOP_GRACE_SECONDS"] = "1"
    training_jobs.start(SAVES_WHEN_TOLD, 2, Environment={"DELAY": "600"})
    training_jobs.await_log("ready", 2)
    training_jobs.command("stop", training_jobs.name)
    assert training_jobs.wait()["TrainingJobStatus"] == "Stopped"
    assert training_jobs.stored() == {"algo-1": "saved"}
    assert all(map(is_gone, pids_in(training_jobs.log())))


def test_a_job_can_be_stopped_before_it_trains(training_jobs):
    files = {"train.py": "print('trained')", "setup.py": "import time; time.sleep(600)"}
    training_jobs.variables["PIP_NO_BUILD_ISOLATION"] = "false"  # pip reads this inverted.
    training_jobs.start(files)
    training_jobs.await_log("Processing")
    training_jobs.command("stop", training_jobs.name)
    assert phases_of(training_jobs.wait()) == ["Starting", "Downloading", "Stopping", "Stopped"]


WAITS = {
    "in ringfuse": ("import ringfuse; ringfuse.init()", "ringfuse.barrier()", MPI),
    "in mpi4py": ("from mpi4py import MPI", "MPI.COMM_WORLD.Barrier()", MPI),
    "for a thread": ("threading.Thread(target=time.sleep, args=[600]).start()", "pass", TORCH),
}


@pytest.mark.quick_only("in ringfuse")
@pytest.mark.parametrize("case", WAITS)
def test_a_rank_that_raises_fails_the_job_while_another_waits(training_jobs, case):
    start, wait, distribution = WAITS[case]
    script = f"""
        import os, threading, time
        {start}
        open("/opt/ml/model/" + os.environ["SM_CURRENT_HOST"], "w").close()
        if os.environ["SM_CURRENT_HOST"] == "algo-2":
            raise KeyError("the cause")
        {wait}
    """
    training_jobs.run(
        script,
        2,
        distribution=distribution,
        ending="Failed",
        RetryStrategy={"MaximumRetryAttempts": 1},
    )
    ended = training_jobs.describe()
    assert ended["FailureReason"].splitlines()[:3] == [
        "AlgorithmError: ExecuteUserScriptError:",
        "ExitCode 1",
        "ErrorMessage \"KeyError: 'the cause'\"",
    ]
    assert phases_of(ended).count("Training") == 1
    assert "algo-2" in training_jobs.stored()


@pytest.mark.quick_only("message")
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("raise SystemExit(3)", 'ExitCode 3\nErrorMessage ""'),
        ("sys.exit('bad data')", 'ExitCode 1\nErrorMessage "bad data"'),
        ("MPI.COMM_WORLD.Abort(7)", "ExitCode 7"),
    ],
    ids=["status", "message", "abort"],
)
def test_a_rank_that_exits_fails_the_job_while_another_waits(training_jobs, ending, expected):
    script = f"""
        import sys
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            {ending}
        MPI.COMM_WORLD.Barrier()
    """
    training_jobs.run(script, 2, distribution=MPI, ending="Failed")
    reason = training_jobs.describe()["FailureReason"]
    assert expected in reason
    assert 'Process "1,mpirank:1,algo-2"' in reason


def test_a_rank_is_the_main_module_and_its_children_may_fail(training_jobs):
    script = """
        import multiprocessing, os, sys
        from beside import VALUE
        def double(value):
            return 2 * value
        if __name__ == "__main__":
            os.wait() if os.fork() else sys.exit(1)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [VALUE]), __file__, sys.argv[1:])
            sys.exit(0)
    """
    files = {"src/train.py": script, "src/beside.py": "VALUE = 4"}
    log = training_jobs.run(files, 1, {"m": "1"}, distribution=MPI)
    assert "[8] /opt/ml/code/src/train.py ['-m', '1']" in log


@pytest.mark.quick_only("kill")
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("print('bad data', file=sys.stderr); sys.exit(3)", 'ExitCode 3\nErrorMessage "bad data"'),
        ("os.kill(os.getpid(), 9)", 'ExitCode 137\nErrorMessage ""\nExtraInfo'),
        ("open('/opt/ml/output/failure', 'w').write('x' * 2000); sys.exit(1)", "x" * 1000),
    ],
    ids=["exit", "kill", "file"],
)
def test_the_reason_is_the_causes_and_not_its_peers(training_jobs, ending, expected):
    script = f"""
        import os, sys, ringfuse
        ringfuse.init()
        ringfuse.barrier()
        if ringfuse.rank() == 1:
            {ending}
        ringfuse.barrier()
    """
    training_jobs.run(script, 2, distribution=MPI, ending="Failed")
    reason = training_jobs.describe()["FailureReason"]
    assert expected in reason
    assert len(reason) <= 1024


def test_a_job_outlives_its_terminal_but_not_its_supervisor(training_jobs):
    training_jobs.submit(training_jobs.request(""))
    request = training_jobs.request(SAVES_WHEN_TOLD, 2)
    (path := training_jobs.folder / "request.yaml").write_text(str(request))
    with subprocess.Popen(
        ["env", "--default-signal=HUP", RINGFUSE, "job", "run", path],  # Even under nohup.
        env=environment(**training_jobs.variables),
        start_new_session=True,
    ) as terminal:
        eventually((training_jobs.home / "jobs/job-2").exists)
        training_jobs.await_log("ready", 2)
        [supervisor] = psutil.Process(terminal.pid).children()
        os.killpg(terminal.pid, signal.SIGHUP)
    assert training_jobs.describe()["TrainingJobStatus"] == "InProgress"

    family = supervisor.children(recursive=True)
    supervisor.kill()
    ended = training_jobs.wait()
    assert ended["TrainingJobStatus"] == "Failed"
    assert "supervisor died" in ended["FailureReason"]
    eventually(lambda: all(is_gone(process.pid) for process in family))
    listed = [line.split()[:2] for line in training_jobs.command("list").stdout.splitlines()]
    assert listed[1:] == [["job-2", "Failed"], ["job-1", "Completed"]]


RESUMES = """
    import os, sys, time
    if not os.path.exists("/opt/ml/checkpoints/state"):
        open("/opt/ml/checkpoints/state", "w").write("step 5")
        print("ready", os.getpid())
        time.sleep(600)
    print("resumed from", open("/opt/ml/checkpoints/state").read())
"""


@pytest.mark.quick_only("1")
@pytest.mark.parametrize("retries", [0, 1])
def test_a_lost_host_is_retried_from_the_checkpoint(training_jobs, tmp_path, retries):
    strategy = {"MaximumRetryAttempts": retries} if retries else None
    training_jobs.start(RESUMES, CheckpointConfig={"S3Uri": "kept"}, RetryStrategy=strategy)
    eventually((tmp_path / "kept/state").exists)
    agent = psutil.Process(*pids_in(training_jobs.log())).parent()
    family = agent.parent().children(recursive=True)
    agent.kill()
    ended = training_jobs.wait()
    if retries:
        assert phases_of(ended).count("Starting") == 2
        assert ended["TrainingJobStatus"] == "Completed"
        assert "resumed from step 5" in training_jobs.log()
    else:
        assert ended["FailureReason"].startswith("InternalServerError: ")
    assert all(is_gone(process.pid) for process in family)
