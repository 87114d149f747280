"""Stall reports, from real processes."""

import os
import signal
import time

import ringfuse as rf
from jobs import TIMEOUT, Job


def reduce_loss(_):
    try:
        return rf.allreduce([1], name="loss", op=rf.Sum).tolist()
    except rf.ShutdownError as error:
        return str(error)


def await_log(capfd, part):
    text = ""
    deadline = time.monotonic() + TIMEOUT
    while part not in text:
        assert time.monotonic() < deadline, text
        time.sleep(0.05)
        text += capfd.readouterr().err
    return text


def test_rank_0_names_the_late_rank_and_the_job_goes_on(capfd):
    with Job("abb", HOROVOD_STALL_CHECK_TIME_SECONDS="1") as job:
        job.start(reduce_loss, [1, 2])
        log = await_log(capfd, "Missing ranks:\n0: [allreduce.loss]\n")
        assert log.count("rank 0: warning: stall: ") == log.count("Missing ranks:")
        job.start(reduce_loss, [0])
        assert job.results() == [[3]] * 3
        assert job.close() == 0


def test_a_frozen_rank_is_named_and_the_shutdown_time_ends_the_wait(capfd):
    limits = {"RINGFUSE_STALL_CHECK_TIME_SECONDS": "1", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "2"}
    with Job("aaa", **limits) as job:
        os.kill(job.pids[2], signal.SIGSTOP)
        try:
            errors = job.run(reduce_loss, [0, 1])
        finally:
            os.kill(job.pids[2], signal.SIGCONT)
        log = await_log(capfd, "\n2!: [allreduce.loss]\n")
        assert "No answer came from rank 2" in log
        for text in log, *errors:
            assert "ranks 0 and 1 wait for allreduce `loss`; rank 2 is stopped" in text
        for error in errors:
            assert "STALL_SHUTDOWN_TIME_SECONDS ends the job (Horovod has been shut down)" in error
