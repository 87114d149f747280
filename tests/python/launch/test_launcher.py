"""`ringfuse run` and `ringfuse.run` on this host, with MPI and without."""

import ast
import contextlib
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ringfuse as rf
from jobs import DIED, ON_LOOPBACK, RINGFUSE, TIMEOUT, Job, environment, is_gone, run, succeed

HOROVODRUN = str(Path(RINGFUSE).with_name("horovodrun"))
both = pytest.mark.parametrize("controller", ["--mpi", "--gloo"])


def launch(controller, ranks, *options):
    on_loopback = ["--mpi-args", " ".join(ON_LOOPBACK)]
    return [HOROVODRUN, controller, *on_loopback, "-np", str(ranks), *map(str, options)]


def are_gone(pids):
    assert pids
    return all(map(is_gone, pids))


@pytest.mark.parametrize("launcher", ["ringfuse", "mpirun"])
def test_a_silent_server_on_the_port_of_an_x_display_does_not_hang_the_start(launcher):
    program = [sys.executable, "-c", "import ringfuse as rf; rf.init(); print(rf.size())"]
    with contextlib.ExitStack() as servers:
        for port in range(6000, 6010):
            with contextlib.suppress(OSError):  # It is taken, which does as well.
                servers.enter_context(socket.create_server(("127.0.0.1", port)))
        if launcher == "ringfuse":
            printed = succeed(*launch("--mpi", 2, *program))
        else:  # Only mpirun itself is protected by hand.
            unset = "env", "-u", "HWLOC_COMPONENTS"
            printed = succeed(*unset, *program, ranks=2, HWLOC_COMPONENTS="-gl")
    assert printed.count("2") == 2


@both
def test_arguments_variables_and_input_reach_the_ranks_byte_for_byte(controller, tmp_path):
    odd = [b"", b":", b"a  b", b"'\"$HOME`id`*\\", b"\xff\n", b"--mca", b"-x", b"--", b"x" * 99_999]
    program = """import os, sys
print((list(map(os.fsencode, sys.argv[1:])), os.environb[b"ODD"], os.getcwd(), sys.stdin.read()))"""
    command = launch(controller, 2, "--output-filename", "logs", sys.executable, "-c", program)
    variables = environment(ODD=os.fsdecode(b"a=\xfe 'b'\n"))
    printed = subprocess.run(
        [*command, *odd], env=variables, cwd=tmp_path, input=b"typed", capture_output=True
    )
    assert printed.returncode == 0, printed.stderr
    for rank, line in enumerate(sorted(printed.stdout.decode().splitlines(keepends=True))):
        tag, _, text = line.partition(":")
        assert tag == f"[{'1,' * (controller == '--mpi')}{rank}]<stdout>"
        expected = (odd, b"a=\xfe 'b'\n", str(tmp_path), ["typed", ""][rank])
        assert ast.literal_eval(text) == expected
        assert (tmp_path / "logs" / f"rank.{rank}" / "stdout").read_text() == line
    assert rank == 1


@both
def test_rank_0_reads_a_terminal_to_its_end(controller):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as typing, open(terminal) as stdin:
        typing.write(b"typed\n\x04")
        printed = subprocess.check_output(
            launch(controller, 2, "cat"), stdin=stdin, timeout=TIMEOUT
        )
    assert printed.endswith(b"0]<stdout>:typed\n")


def test_a_variable_that_is_given_to_mpirun_wins_over_the_launchers():
    options = "--mpi-args", " ".join([*ON_LOOPBACK, "-x", "ODD=given"])
    printed = succeed(*launch("--mpi", 1, *options, "printenv", "ODD"), ODD="inherited")
    assert printed == "[1,0]<stdout>:given\n"


@pytest.mark.alternate
@pytest.mark.quick_only("--mpi")
@both
def test_the_cores_are_shared_out_unless_the_user_has(controller):
    def threads(ranks, given):
        command = launch(controller, ranks, "printenv", "OMP_NUM_THREADS")
        printed = succeed(*command, OMP_NUM_THREADS=given)
        return [int(line.partition(":")[2]) for line in printed.splitlines()]

    (whole,) = threads(1, "")
    assert 1 <= whole <= len(os.sched_getaffinity(0))
    assert threads(2, "") == [max(1, whole // 2)] * 2
    assert threads(2, "7") == [7, 7]


@both
def test_the_failed_ranks_own_error_comes_last_and_no_process_is_left(controller, tmp_path):
    # Rank 1 is the cause, but rank 0 exits first. Rank 2 hangs, and all have a detached child.
    program = """
import atexit, os, subprocess, time
import ringfuse as rf
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(os.getpid(), child.pid, end=" ")
atexit.register(lambda: rank == 1 and (time.sleep(1), os._exit(7)))
rf.init()
rank = rf.rank()
rf.barrier()
if rank == 1:
    raise KeyError("the cause")
rf.barrier() if rank == 0 else time.sleep(600)
"""
    ended = run(*launch(controller, 3, sys.executable, "-c", program))
    assert ended.returncode == 7, ended.stderr
    assert "ShutdownError" in ended.stderr
    assert f"rank 1 on {socket.gethostname()} exited with status 7" in ended.stderr
    assert ended.stderr.endswith("\nKeyError: 'the cause'\n")
    pids = [pid for line in ended.stdout.splitlines() for pid in line.partition(":")[2].split()]
    assert len(pids) == 6
    assert are_gone(pids)


@both
def test_the_survivors_of_a_killed_rank_get_their_errors_before_they_are_ended(controller):
    program = """
import os, time
import ringfuse as rf
rf.init()
rf.barrier()
if rf.rank() == 2:
    time.sleep(0.2)
    os.kill(os.getpid(), 9)
try:
    rf.allreduce(1, name="loss")
except rf.ShutdownError as error:
    print(error, flush=True)
"""
    ended = run(*launch(controller, 3, sys.executable, "-c", program))
    assert ended.returncode == 137
    assert ended.stdout.count("for allreduce `loss`; rank 2 sent no state") == 2, ended.stdout


def test_a_stopped_rank_is_named_and_woken_to_take_its_sigterm():
    program = """
import os, signal, time
import ringfuse as rf
rf.init()
signal.signal(signal.SIGTERM, lambda *_: (os.write(1, b"saved\\n"), os._exit(0)))
if rf.rank() == 1:
    os.kill(os.getpid(), signal.SIGSTOP)
    while True:  # Any thread may take the signal, which then interrupts no sleep of this one.
        time.sleep(0.05)
rf.barrier()
"""
    command = launch("--gloo", 2, sys.executable, "-c", program)
    ended = run(*command, RINGFUSE_HEARTBEAT_TIMEOUT_SECONDS="1")
    assert "rank 1 sent no heartbeat for 1 s: its process is stopped" in ended.stderr
    assert ended.stdout.count("saved") == 1


@both
def test_a_killed_rank_and_a_missing_command_are_reported(controller):
    killed = run(*launch(controller, 1, "sh", "-c", "kill -9 $$"))
    assert (killed.returncode, "was ended by signal 9" in killed.stderr) == (137, True)
    missing = run(*launch(controller, 2, "no such program"))
    assert missing.returncode == 127
    assert missing.stderr.endswith("cannot run no such program: No such file or directory\n")


def test_an_mpirun_that_hangs_after_its_ranks_have_ended_is_not_waited_for(tmp_path):
    (tmp_path / "mpirun").write_text(
        f'#!/bin/sh\n{shutil.which("mpirun")} "$@"\n[ "$1" = --version ] || exec sleep 600\n'
    )
    (tmp_path / "mpirun").chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    assert succeed(*launch("--mpi", 2, "echo", "done"), PATH=path).count("done") == 2


def test_a_failure_of_mpirun_itself_is_reported():
    ended = run(HOROVODRUN, "--mpi", "--mpi-args=--nonsense", "-np", 1, "true")
    assert ended.returncode != 0
    assert "nonsense" in ended.stderr.partition("horovodrun: mpirun failed")[2]


@pytest.mark.alternate
@pytest.mark.quick_only("15---gloo", "9---mpi")
@both
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=format)
def test_the_ranks_end_with_the_launcher(controller, number):
    script = "trap 'echo heard; exit' TERM; sleep 600 & echo $$ $PPID $!; wait"
    command = launch(controller, 2, "sh", "-c", script)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as launcher:
        lines = [launcher.stdout.readline() for _ in range(2)]
        pids = [int(pid) for line in lines for pid in line.partition(b":")[2].split()]
        launcher.send_signal(number)
        rest = launcher.communicate(timeout=TIMEOUT)[0]
    if number == signal.SIGTERM:
        assert (launcher.returncode, rest.count(b"heard")) == (128 + number, 2)
    else:
        deadline = time.monotonic() + TIMEOUT
        while not are_gone(pids) and time.monotonic() < deadline:
            time.sleep(0.05)
    assert are_gone(pids)


@both
def test_a_function_runs_on_every_rank(controller):
    offset = 10

    def work(a, *, b):
        rf.init()
        return rf.allreduce(rf.rank(), op=rf.Sum) + offset + a * b * rf.rank(), rf.mpi_enabled()

    def fail():
        raise KeyError("the cause")

    mpi = controller == "--mpi"
    options = {"use_mpi": mpi, "use_gloo": not mpi, "mpi_args": " ".join(ON_LOOPBACK)}
    with pytest.warns(DeprecationWarning, match="np is deprecated"):
        results = rf.run(work, (2,), {"b": 50}, np=3, **options)
    assert results == [(13, mpi), (113, mpi), (213, mpi)]
    with pytest.raises(RuntimeError, match=r"KeyError: 'the cause'$"):
        rf.run(fail, **options)


def test_a_function_that_cannot_return_or_be_launched_is_an_error():
    with pytest.raises(RuntimeError, match="rank 0 exited before the function had returned"):
        rf.run(sys.exit, use_gloo=True)
    for options in ({"hosts": "a:1", "hostfile": "a"}, {"use_gloo": True, "use_mpi": True}):
        with pytest.raises(ValueError, match="not both"):
            rf.run(print, **options)


def test_over_tcp_init_repeats_and_hears_of_a_rank_that_has_ended():
    def repeat(rank):
        held = []
        for turn in range(50):
            rf.init()
            assert rf.allreduce([turn * rank] * 9000).tolist() == [turn] * 9000
            assert (rf.gloo_enabled(), rf.mpi_enabled()) == (True, False)
            rf.shutdown()
            held.append(len(os.listdir("/proc/self/fd")))
        return len(set(held))

    def too_late(_):
        with pytest.raises(rf.ShutdownError, match="rank 2 has ended"):
            rf.init()

    with Job("aab", init=False, launcher=[RINGFUSE, "run", "--gloo"]) as job:
        assert job.run(repeat) == [1] * 3
        job.start(too_late, [0, 1])
        job.run(lambda _: sys.exit(), [2])
        assert job.results([0, 1]) == [None, None]
        assert job.close() == 0


def test_over_tcp_overlapping_sets_progress_and_a_death_is_an_error():
    def overlap(rank):
        sets = [rf.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
        mine = [each for each in sets if each.included()][:: -1 if rank == 1 else 1]
        values = np.full(2_000_000, rank + 1)
        handles = [rf.allreduce_async(values, op=rf.Sum, process_set=each) for each in mine]
        return sorted(total for handle in handles for total in np.unique(rf.synchronize(handle)))

    def death(rank):
        if rank == 1:
            os._exit(9)
        with pytest.raises(rf.ShutdownError, match="rank 1 died"):
            rf.allreduce(np.ones(100_000))

    with Job("abc", launcher=[RINGFUSE, "run", "--gloo"]) as job:
        assert job.run(overlap) == [[3, 4], [3, 5], [4, 5]]
        job.run(lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN))  # To outlive rank 1.
        assert job.run(death) == [None, DIED, None]
        assert job.close() == 9
