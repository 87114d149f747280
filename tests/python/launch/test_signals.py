"""Whom a signal reaches, and how long they then have."""

import contextlib
import json
import signal
import subprocess
import sys

import psutil
import pytest

from job_support import MPI
from jobs import RINGFUSE, TIMEOUT, environment, run
from test_launcher import both, launch

# It has a worker, as a data loader has.
SCRIPT = """
import multiprocessing, os, signal, sys, time
import ringfuse as rf
heard = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: heard.append(number))
def work():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    started.set()
    time.sleep(600)
started = multiprocessing.Event()
(worker := multiprocessing.Process(target=work, daemon=True)).start()
started.wait()
rf.init()
print("ready")
while not rf.allreduce(len(heard), op=rf.Min):
    time.sleep(0.02)
time.sleep(float(os.environ.get("DELAY", 0.3)))
rf.barrier()
print("saved after", signal.Signals(heard[0]).name, "with its worker" * worker.is_alive())
"""
WRAPPERS = {
    "bare": [],
    "shell": ["sh", "-c", '"$@"; true', "sh"],
    "pipeline with a trap": ["bash", "-c", 'trap true EXIT; "$@" | cat', "bash"],
}


@contextlib.contextmanager
def started(controller, *words, **variables):
    heeding = "env", "--default-signal=INT"  # A shell's background job would ignore it.
    command = [*heeding, *launch(controller, 2, *words, sys.executable, "-c", SCRIPT)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(**variables), **pipes) as launcher:
        try:
            assert all("ready" in launcher.stdout.readline() for _ in range(2))
            yield launcher
        finally:
            launcher.kill()


@pytest.mark.quick_only("--mpi-bare-15", "--gloo-bare-10", "--gloo-pipeline with a trap-15")
@pytest.mark.parametrize(
    ("controller", "wrapper", "number"),
    [
        ("--mpi", "bare", signal.SIGTERM),
        ("--gloo", "bare", signal.SIGUSR1),
        ("--gloo", "shell", signal.SIGTERM),
        ("--mpi", "shell", signal.SIGUSR1),
        ("--gloo", "pipeline with a trap", signal.SIGTERM),
    ],
    ids=format,  # Before Python 3.11, `str` gives a signal's name.
)
def test_a_signal_reaches_the_script_and_not_its_workers(controller, wrapper, number):
    with started(controller, *WRAPPERS[wrapper]) as launcher:
        launcher.send_signal(number)
        printed = launcher.communicate(timeout=TIMEOUT)[0]
    assert printed.count(f"saved after {number.name} with its worker") == 2
    assert launcher.returncode == (0 if number == signal.SIGUSR1 else 128 + number)


def test_an_orphan_that_ignores_the_signal_is_not_taken_for_the_script():
    script = """
        trap '' TERM
        (setsid tail --pid $$ --sleep-interval 0.05 --follow /dev/null &)
        exec env --default-signal=TERM sh -c 'echo ready; exec sleep 600'
    """
    command = launch("--gloo", 1, "--stop-grace-seconds", 600, "sh", "-c", script)
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as launcher:
        try:
            assert b"ready" in launcher.stdout.readline()
            launcher.terminate()
            assert launcher.wait(TIMEOUT) == 128 + signal.SIGTERM
        finally:
            launcher.send_signal(signal.SIGINT)


def signal_all(root):
    for process in [*root.children(recursive=True), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()


@pytest.mark.quick_only("--gloo")
@both
def test_ranks_have_their_whole_grace_when_every_process_is_signalled(controller):
    with started(controller, "--stop-grace-seconds", 60, DELAY="6") as launcher:
        for _ in range(2):
            signal_all(psutil.Process(launcher.pid))
        assert launcher.communicate(timeout=TIMEOUT)[0].count("saved after SIGTERM") == 2


@pytest.mark.parametrize("how", ["no grace", "a second Ctrl-C"])
def test_the_grace_can_be_cut_short(how):
    grace = "0" if how == "no grace" else "600"
    with started("--gloo", DELAY="60", RINGFUSE_STOP_GRACE_SECONDS=grace) as launcher:
        launcher.terminate()
        while grace != "0" and launcher.poll() is None:
            launcher.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(0.5)
        assert "saved" not in launcher.communicate(timeout=TIMEOUT)[0]


def test_a_bad_grace_is_named():
    ended = run(*launch("--gloo", 1, "--stop-grace-seconds", "soon", "true"))
    assert "--stop-grace-seconds must be a whole number from 0 to 86400" in ended.stderr


def test_a_job_has_its_grace_when_every_process_is_signalled(training_jobs):
    script = f"import os; print('agent', os.getppid())\n{SCRIPT}"
    training_jobs.start(script, 2, distribution=MPI, Environment={"DELAY": "3"})
    training_jobs.await_log("ready", 2)
    agent = training_jobs.log().partition(":agent ")[2].split()[0]
    signal_all(psutil.Process(int(agent)).parent())
    assert training_jobs.wait()["TrainingJobStatus"] == "Stopped"
    assert training_jobs.log().count("saved after SIGTERM") == 2


def test_the_command_that_runs_a_job_passes_on_a_warning(training_jobs):
    request = training_jobs.request(SCRIPT, 2, distribution=MPI)
    (path := training_jobs.folder / "request.json").write_text(json.dumps(request))
    options = {"env": environment(**training_jobs.variables), "stdout": subprocess.PIPE}
    with subprocess.Popen([RINGFUSE, "job", "run", path], text=True, **options) as command:
        for _ in range(2):
            next(line for line in command.stdout if "ready" in line)
        command.send_signal(signal.SIGUSR1)
        assert command.stdout.read().count("saved after SIGUSR1 with its worker") == 2
    assert command.returncode == 0
