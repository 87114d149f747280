"""Mismatches, exits, deaths and Ctrl-C, with real processes."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import ringfuse as rf
from jobs import DIED, RINGFUSE, SPARING_SURVIVORS, Job, run


def reduce_until_it_fails(_):
    tensor = np.zeros(2_000_000, np.float32)
    try:
        while True:
            rf.allreduce_(tensor, name="gradient")
    except rf.ShutdownError as error:
        return str(error)


def warm_up(_):
    """Has the rank import this module, so that the next function starts at once."""
    rf.barrier()


def test_a_mismatch_fails_everywhere_and_the_next_operation_works(pair):
    def case(rank):
        with pytest.raises(rf.MismatchError) as caught:
            rf.allreduce(np.ones((2, 3 + rank)), name="fc.weight")
        return str(caught.value), rf.allreduce([rank], name="fc.weight", op=rf.Sum).tolist()

    message = (
        "allreduce.fc.weight: Mismatched ALLREDUCE tensor shapes: "
        "rank 0 has [2, 3]; rank 1 has [2, 4]."
    )
    assert pair.run(case) == [(message, [1])] * 2


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_rank_that_exits_is_an_error_for_the_others(hosts):
    with Job(hosts) as job:
        job.start(reduce_until_it_fails, [0])
        job.start(lambda _: sys.exit(0), [1])
        assert "allreduce.gradient: Ringfuse has been shut down: rank 1" in job.results([0])[0]
        assert job.close() == 0


@pytest.mark.quick_only("aaa-0", "aabb-3")
@pytest.mark.parametrize(("hosts", "victim"), [("aaa", 0), ("aaa", 2), ("abc", 1), ("aabb", 3)])
def test_a_rank_killed_in_mid_transfer_is_an_error_for_the_others(hosts, victim):
    with Job(hosts, launcher=SPARING_SURVIVORS) as job:
        job.run(warm_up)
        job.start(reduce_until_it_fails)
        time.sleep(0.2)
        os.kill(job.pids[victim], signal.SIGKILL)
        results = job.results()
        assert results.pop(victim) == DIED
        for message in results:
            assert f"rank {victim} died" in message


@pytest.mark.quick_only("MPI")
@pytest.mark.parametrize(
    ("hosts", "launcher", "cause"),
    [
        ("aaa", SPARING_SURVIVORS, "its process is stopped"),
        ("abc", SPARING_SURVIVORS, "it is frozen, or cut off"),
        ("abc", [RINGFUSE, "run", "--gloo"], "it is frozen, or cut off"),
    ],
    ids=["shared memory", "MPI", "TCP"],
)
def test_a_frozen_rank_is_an_error_for_the_others_and_a_slow_one_is_not(hosts, launcher, cause):
    def hold_the_gil(rank):
        ctypes.PyDLL(None).sleep(3 if rank == 0 else 0)
        return int(rf.allreduce(1, op=rf.Sum))

    with Job(hosts, launcher=launcher, RINGFUSE_HEARTBEAT_TIMEOUT_SECONDS="2") as job:
        job.run(warm_up)
        assert job.run(hold_the_gil) == [3] * 3
        job.start(reduce_until_it_fails)
        time.sleep(0.2)
        os.kill(job.pids[0], signal.SIGSTOP)
        try:
            messages = job.results([1, 2])
        finally:
            os.kill(job.pids[0], signal.SIGCONT)
        for message in *messages, *job.results([0]):
            assert f"rank 0 sent no heartbeat for 2 s: {cause}" in message


def test_starting_again_after_a_rank_has_exited_is_an_error():
    def restart(_):
        assert "shut down" in reduce_until_it_fails(0)
        rf.shutdown()
        with pytest.raises(rf.ShutdownError, match="another rank has reached the end"):
            rf.init()
        return "told"

    with Job("aaa") as job:
        job.start(lambda _: sys.exit(0), [1])
        assert job.run(restart, [0, 2]) == ["told", "told"]


def test_a_forked_child_cannot_communicate_and_does_not_hide_a_death():
    def fork(_):
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                rf.barrier()
            except rf.RingfuseError as error:
                rf.shutdown()
                os.write(writing, str(error).encode())
                time.sleep(600)
            finally:
                os._exit(0)
        os.close(writing)
        return child, os.read(reading, 1000).decode()

    with Job("aa", launcher=SPARING_SURVIVORS) as job:
        [(child, message)] = job.run(fork, [1])
        try:
            assert "forked child" in message
            assert job.run(lambda _: int(rf.allreduce(1, op=rf.Sum))) == [2, 2]
            os.kill(job.pids[1], signal.SIGKILL)
            assert "rank 1 died" in job.run(reduce_until_it_fails, [0])[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_waits_release_the_gil_and_yield_to_ctrl_c(hosts):
    def interrupted(_):
        handle = rf.allreduce_async([1], name="kept", op=rf.Sum)
        for wait in (lambda: rf.synchronize(handle), lambda: rf.allreduce([1], name="dropped")):
            # The timer's thread can run only if the wait lets go of the GIL.
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
        return handle

    def late(_):
        return rf.allreduce([3], name="dropped")[0], rf.allreduce([2], name="kept", op=rf.Sum)[0]

    with Job(hosts) as job:
        [handle] = job.run(interrupted, [0])
        assert job.run(late, [1]) == [(2, 3)]
        assert job.run(lambda _: rf.synchronize(handle).tolist(), [0]) == [[3]]


def test_ctrl_c_gets_out_of_a_transfer_with_a_frozen_peer():
    def interrupted(_):
        try:
            reduce_until_it_fails(0)
            time.sleep(60)
        except KeyboardInterrupt:
            return "interrupted"

    with Job("aa") as job:
        job.run(warm_up)
        job.start(interrupted, [0])
        job.start(reduce_until_it_fails, [1])
        time.sleep(0.3)
        os.kill(job.pids[1], signal.SIGSTOP)
        time.sleep(0.1)
        os.kill(job.pids[0], signal.SIGINT)
        try:
            assert job.results([0]) == ["interrupted"]
        finally:
            os.kill(job.pids[1], signal.SIGCONT)
        job.run(lambda _: rf.shutdown(), [0])
        assert "rank 0" in job.results([1])[0]


def test_an_uncaught_exception_ends_the_job_although_the_other_ranks_are_busy():
    program = "import ringfuse as rf; rf.init(); 1 / (rf.rank() - 1); __import__('time').sleep(600)"
    finished = run(sys.executable, "-c", program, ranks=3)
    assert finished.returncode != 0
    assert "ZeroDivisionError" in finished.stderr


def test_a_daemon_thread_left_waiting_does_not_spoil_the_exit():
    program = (
        "import ringfuse as rf, threading, time; rf.init(); name = str(rf.rank());"
        "threading.Thread(target=lambda: rf.allreduce(1, name=name), daemon=True).start();"
        "time.sleep(0.1)"
    )
    assert run(sys.executable, "-c", program, ranks=2).returncode == 0
