"""`ringfuse inspect`, on jobs that hang for real, and on what failed jobs leave."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import time

import pytest

import ringfuse as rf
from jobs import DATA, RINGFUSE, SPARING_SURVIVORS, TIMEOUT, Job, needs_root, run, succeed
from ringfuse._cli.inspect.snapshots import find_endpoints

LAUNCHERS = {"aaaa": {}, "aabb": {"launcher": [RINGFUSE, "run", "--gloo"]}}


@pytest.fixture(scope="module", params=LAUNCHERS)
def four(request):
    with Job(request.param, **LAUNCHERS[request.param]) as job:
        job.run(calls("loss", "accuracy"))
        yield job
        assert job.close() == 0


def calls(*names):
    def reduce(_):
        with contextlib.suppress(rf.ShutdownError):
            for name in names:
                rf.allreduce(1, name=name)

    return reduce


def await_report(target, sentence, *options):
    """The ranks may not have got there yet."""
    deadline = time.monotonic() + TIMEOUT
    while sentence not in (report := succeed(RINGFUSE, "inspect", target, *options)):
        assert time.monotonic() < deadline, report
    return report


def skip_a_call(rank):
    if rank != 2:
        rf.allreduce(1, name="loss")
    rf.allreduce(1, name="accuracy")


def give_another_name(rank):
    rf.allreduce(1, name="val_loss" if rank == 2 else "loss")


def change_the_order(rank):
    metrics = {"accuracy": 1, "loss": 2} if rank == 2 else {"loss": 2, "accuracy": 1}
    for name, value in metrics.items():
        rf.allreduce(value, name=name)


@pytest.mark.quick_only("order")
@pytest.mark.parametrize(
    ("program", "instead", "lines"),
    [
        (skip_a_call, "accuracy", (2, 3)),
        (give_another_name, "val_loss", (1, 1)),
        (change_the_order, "accuracy", (3, 3)),
    ],
    ids=["skipped", "name", "order"],
)
def test_calls_that_differ_are_shown_side_by_side(program, instead, lines):
    usual, odd = (
        f"is at test_inspect.py:{program.__code__.co_firstlineno + line} in {program.__name__}, "
        "and last submitted allreduce.first, allreduce."
        for line in lines
    )
    with Job("aabb") as job:
        job.run(calls("first"))
        job.start(program)
        waits = f"ranks 0, 1 and 3 wait for allreduce `loss`; rank 2 submitted `{instead}` instead"
        report = await_report(
            job.process.pid, f"{waits}. Rank 0 {usual}loss; rank 2 {odd}{instead}"
        )
        assert f", in {program.__name__}\n" in report
        job.process.terminate()


@pytest.mark.quick_only("aabb")
def test_a_rank_that_is_busy_beside_its_operation_is_shown_where_it_is(four, tmp_path):
    def overlap(rank):
        names = ["b", "a"] if rank == 2 else ["a", "b"]
        handles = []
        for name in names:
            handles.append(rf.allreduce_async(1, name=name))
            load_a_batch(tmp_path / "go")
        return [int(rf.synchronize(handle)) for handle in handles]

    four.start(overlap)
    await_report(four.pids[0], " in load_a_batch, and last submitted ")
    (tmp_path / "go").touch()
    assert four.results() == [[1, 1]] * 4


def load_a_batch(signal_file):
    while not signal_file.exists():
        time.sleep(0.01)


@pytest.mark.quick_only("aaaa")
def test_a_rank_in_its_own_code_is_shown_with_its_stack(four, tmp_path):
    four.start(calls("loss"), [0, 1, 3])
    four.start(lambda rank: (load_a_batch(tmp_path / "go"), calls("loss")(rank)), [2])
    sentence = "wait for allreduce `loss`; rank 2 has not submitted it, and is busy at test_inspect"
    await_report(four.pids[3], f"ranks 0, 1 and 3 {sentence}")
    (job,) = json.loads(await_report(four.pids[0], sentence, "--json"))
    assert job["diagnosis"].endswith(" in load_a_batch")
    assert [rank["pid"] for rank in job["ranks"]] == four.pids
    assert job["ranks"][1]["sets"][0]["recent"][-1] == "allreduce.loss"
    assert "in load_a_batch" in job["ranks"][2]["stack"]
    (tmp_path / "go").touch()
    four.results()
    await_report(job["job"], "no rank waits for another\n")


def test_a_rank_that_holds_the_gil_still_answers(four):
    def hold(rank):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        ctypes.PyDLL(None).pause()
        calls("loss")(rank)

    four.start(calls("loss"), [1, 2, 3])
    four.start(hold, [0])
    await_report(four.pids[0], "rank 0 has not submitted it, and is busy in native code")
    os.kill(four.pids[0], signal.SIGUSR1)
    four.results()


@pytest.mark.quick_only("aabb-3")
@pytest.mark.parametrize("stopped", [0, 3])
def test_a_stopped_process_is_named(four, stopped):
    os.kill(four.pids[stopped], signal.SIGSTOP)
    try:
        four.start(calls("loss"))
        others = "1, 2 and 3" if stopped == 0 else "0, 1 and 2"
        sentence = f"ranks {others} wait for allreduce `loss`; rank {stopped} is stopped"
        await_report(four.process.pid, sentence)
    finally:
        os.kill(four.pids[stopped], signal.SIGCONT)
    four.results()


def test_a_wait_in_a_process_set_is_named_and_a_name_cannot_steer_the_terminal(four):
    def reduce(_):
        rf.allreduce(1, name="\x1b[2J", process_set=rf.test_set)

    four.run(lambda _: setattr(rf, "test_set", rf.add_process_set([1, 3])))
    four.start(reduce, [1])
    sentence = r"rank 1 waits for allreduce `\x1b[2J` in the process set of ranks 1 and 3; rank 3"
    assert "\x1b" not in await_report(four.pids[0], sentence)
    four.start(reduce, [3])
    four.results([1, 3])


def test_another_user_is_told_nothing(four):
    def listen(_):
        endpoint = find_endpoints(str(os.getpid()))[1]
        if (child := os.fork()) == 0:
            try:
                os.setuid(65534)
                with socket.socket(socket.AF_UNIX) as link:
                    link.connect(f"\0{endpoint.address}")
                    assert link.recv(100) == b""
                with pytest.raises(PermissionError, match="only its owner"):
                    find_endpoints(str(endpoint.pid))
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1]

    needs_root()
    assert four.run(listen, [0]) == [0]


def error_of(name):
    def reduce(_):
        with pytest.raises(rf.ShutdownError) as caught:
            rf.allreduce(1, name=name)
        return str(caught.value)

    return reduce


def test_the_error_and_the_record_of_a_failed_job_both_explain_it(tmp_path):
    home = {"RINGFUSE_HOME": str(tmp_path), "RINGFUSE_FAILURE_RECORDS": "1"}
    with Job("aab", **home) as job:
        job.run(calls("first"))
        job.start(error_of("loss"), [0, 1])
        await_report(job.pids[0], "ranks 0 and 1 wait")
        job.run(lambda _: rf.shutdown(), [2])
        errors = job.results([0, 1])
    (record,) = (tmp_path / "failures").iterdir()
    analysis = (
        "rank 2 called shutdown or reached the end of its program. At that moment: "
        "ranks 0 and 1 wait for allreduce `loss`; rank 2 left without submitting it"
    )
    error = (
        f"allreduce.loss: Ringfuse has been shut down: {analysis}. "
        f"See `ringfuse inspect {record.name}` (Horovod has been shut down)"
    )
    assert errors == [error] * 2
    report = succeed(RINGFUSE, "inspect", record.name, **home)
    assert f"the job failed: {analysis}\n" in report
    assert "allreduce.first, allreduce.loss" in report
    assert record.stat().st_mode & 0o077 == 0


def test_a_death_that_ends_a_hang_has_the_hang_in_its_error():
    with Job("aaaa", launcher=SPARING_SURVIVORS) as job:
        job.run(calls("loss"))
        job.start(error_of("loss"), [0, 1, 3])
        job.start(error_of("val_loss"), [2])
        await_report(job.pids[0], "ranks 0, 1 and 3 wait for allreduce `loss`; rank 2 submitted")
        os.kill(job.pids[3], signal.SIGKILL)
        for error in job.results([0, 1, 2]):
            assert (
                "rank 3 died, or rank 0 lost the connection to it. At that moment: ranks 0 and 1 "
                "wait for allreduce `loss`; rank 2 submitted `val_loss` instead; rank 3 sent no "
                "state. Rank 0 last submitted allreduce.loss, allreduce.loss; rank 2 last "
                "submitted allreduce.loss, allreduce.val_loss"
            ) in error


def test_a_job_that_ends_well_leaves_no_record(tmp_path):
    with Job("ab", RINGFUSE_HOME=str(tmp_path), RINGFUSE_FAILURE_RECORDS="1") as job:
        job.run(calls("loss"))
    assert not list(tmp_path.iterdir())


def test_a_record_of_format_1_opens_and_a_damaged_or_later_one_is_refused(tmp_path):
    record = shutil.copytree(DATA / "failure-1", tmp_path / "record")
    assert "ranks 0 and 1 wait for allreduce `loss`" in succeed(RINGFUSE, "inspect", record)
    whole = (record / "rank-0.json").read_text()
    later = whole.replace('"version":1', '"version":2')
    for content, message in (later, "needs a later Ringfuse"), (whole[:40], "parse error"):
        (record / "rank-0.json").write_text(content)
        ended = run(RINGFUSE, "inspect", record)
        assert ended.returncode != 0
        assert "rank-0.json" in ended.stderr
        assert message in ended.stderr


def test_a_reader_that_has_gone_is_no_error_to_report():
    reading, writing = os.pipe()
    os.close(reading)
    command = [RINGFUSE, "inspect", DATA / "failure-1"]
    with open(writing, "wb") as pipe:
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_a_target_that_is_no_job_is_an_error():
    ended = run(RINGFUSE, "inspect", "no-such-job")
    assert ended.returncode != 0
    assert "no-such-job is no job or process" in ended.stderr
