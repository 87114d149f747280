"""Timelines of real jobs, and the commands that read them."""

import json
import os
import signal
import sys
import time

import numpy as np
import pytest

import ringfuse as rf
from jobs import RINGFUSE, SPARING_SURVIVORS, Job, run, succeed

AWKWARD = 'a "name"\\ [/b] </script>\n\x1b[2J\u2028\u00e9\U0001f600'


def named(events, name, **fields):
    return [e for e in events if e["name"] == name and fields.items() <= e.items()]


def train(rank):
    with rf.span("forward"), rf.span(AWKWARD):
        time.sleep(0.05 * rank)
    rf.grouped_allreduce([np.ones((2, 3), "f4"), np.ones(50_000, "f4")], name="layer")
    rf.allreduce(np.ones((4, 5)), name=AWKWARD)
    rf.allreduce(1, name="\0\ud800")
    rf.broadcast(1, 0)
    rf.allgather([1])


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("timeline") / "trace [1].json"
    with Job("aaa", HOROVOD_TIMELINE=str(path), HOROVOD_TIMELINE_MARK_CYCLES="1") as job:
        job.run(train)
    return path


def test_a_clean_end_leaves_one_file_with_every_rank(trace):
    assert list(trace.parent.iterdir()) == [trace]
    events = json.loads(trace.read_text())
    processes = {e["pid"]: e["args"]["name"] for e in named(events, "process_name")}
    assert processes == {0: "rank 0", 1: "rank 1", 2: "rank 2"}
    for rank in range(3):
        for kind in ("ALLREDUCE", "BROADCAST", "ALLGATHER"):
            spans = len(named(events, kind, pid=rank, ph="X"))
            assert spans == (3 if kind == "ALLREDUCE" else 1)
            for phase in "BE":
                assert len(named(events, f"NEGOTIATE_{kind}", pid=rank, ph=phase)) == spans
        assert named(events, "CYCLE_START", pid=rank)
        assert [e["ph"] for e in named(events, AWKWARD, pid=rank)] == ["B", "E"]


def test_transfers_show_what_was_fused_and_how(trace):
    events = json.loads(trace.read_text())
    fused, alone, _ = (e["args"] for e in named(events, "SHM_ALLREDUCE", pid=1))
    assert fused["tensors"] == ["grouped_allreduce.layer_1of2", "grouped_allreduce.layer_2of2"]
    assert (fused["bytes"], fused["algorithm"]) == (200_024, "two_shot")
    assert alone["tensors"] == [f"allreduce.{AWKWARD}"]
    arguments = named(events, "ALLREDUCE", pid=1)[1]["args"]
    assert (arguments["dtype"], arguments["shape"]) == ("float64", "[4, 5]")


def test_the_summary_shows_who_waited(trace):
    lines = [line.split() for line in succeed(RINGFUSE, "timeline", "summary", trace).splitlines()]
    events = json.loads(trace.read_text())
    for rank, row in enumerate(lines[2:5]):
        timed = [e for e in events if e["pid"] == rank and "ts" in e]
        duration = max(e["ts"] + e.get("dur", 0) for e in timed) - min(e["ts"] for e in timed)
        waited = sum(e["dur"] for e in named(timed, "WAIT_FOR_PEERS"))
        assert (row[0], row[3]) == (str(rank), f"{waited / duration:.1%}")
    assert ["forward", "1"] in [line[:2] for line in lines]
    assert "\x1b" not in "".join(map("".join, lines))


def test_ranks_whose_clocks_differ_are_aligned(tmp_path):
    in_the_future = ["unshare", "--user", "--map-root-user", "--time", "--monotonic", "5000"]
    if run(*in_the_future, "true").returncode != 0:
        assert not os.environ.get("CI"), "CI must be able to make time namespaces"
        pytest.skip("this kernel or user cannot make a time namespace")
    path = tmp_path / "trace.json"
    program = [sys.executable, "-c", "import ringfuse as rf; rf.init(); rf.barrier(); rf.barrier()"]
    before = time.time()
    line = f'[ $OMPI_COMM_WORLD_RANK = 0 ] || set -- {" ".join(in_the_future)} "$@"; exec "$@"'
    succeed(
        "--mca",
        "btl",
        "self,tcp",
        "sh",
        "-c",
        line,
        "sh",
        *program,
        ranks=2,
        HOROVOD_TIMELINE=str(path),
    )
    events = json.loads(path.read_text())
    epoch = events[0]["args"]["start_time_since_epoch_in_micros"]
    barriers = named(events, "NEGOTIATE_BARRIER")
    assert {event["pid"] for event in barriers} == {0, 1}
    assert all(before < (epoch + event["ts"]) / 1e6 < time.time() for event in barriers)


def test_starting_switching_and_stopping(pair, tmp_path):
    first, second, nowhere = tmp_path / "1.json", tmp_path / "2.json", tmp_path / "no" / "3.json"

    def case(rank):
        rf.stop_timeline()
        with rf.span("began before the timeline"):
            rf.start_timeline(first)
        rf.allreduce(1, name="a")
        rf.start_timeline(str(first))
        with pytest.raises(rf.RingfuseError, match=f"{nowhere}.*No such file"):
            rf.start_timeline(nowhere)
        rf.allreduce(1, name="b")
        rf.start_timeline(second)
        rf.allreduce(1, name="c")
        rf.stop_timeline()
        rf.allreduce(1, name="d")

    pair.run(case)
    assert sorted(tmp_path.iterdir()) == [first, second]
    for path, names in [(first, "abab"), (second, "cc")]:
        reductions = named(json.loads(path.read_text()), "ALLREDUCE")
        assert [e["args"]["name"] for e in reductions] == [f"allreduce.{n}" for n in names]


@pytest.mark.parametrize("path", ["/nonexistent/trace.json", "/tmp"])
def test_an_unwritable_path_fails_init_and_is_named(path):
    start = "import ringfuse; ringfuse.init()"
    finished = run(sys.executable, "-c", start, ranks=2, HOROVOD_TIMELINE=path)
    assert f"RingfuseError: cannot write the timeline to '{path}'" in finished.stderr


def test_a_second_init_leaves_the_first_ones_timeline(tmp_path):
    program = """import ringfuse as rf
for name in "ab":
    rf.init(), rf.allreduce(1, name=name), rf.shutdown()"""
    succeed(sys.executable, "-c", program, ranks=2, HOROVOD_TIMELINE=str(tmp_path / "trace.json"))
    assert {
        path.name: {e["args"]["name"] for e in named(json.loads(path.read_text()), "ALLREDUCE")}
        for path in tmp_path.iterdir()
    } == {"trace.json": {"allreduce.a"}, "trace.2.json": {"allreduce.b"}}


def test_two_groups_that_run_at_once_each_get_a_file(tmp_path):
    program = """import os, time, ringfuse as rf
me = int(os.environ["OMPI_COMM_WORLD_RANK"])
rf.init([0, 1] if me < 2 else [2, 3])
rf.allreduce(1, name="ab"[me // 2])
folder = os.path.dirname(os.environ["HOROVOD_TIMELINE"])
os.mkdir(f"{folder}/began{me}")
while sum(name.startswith("began") for name in os.listdir(folder)) < 4:
    time.sleep(0.01)"""
    succeed(sys.executable, "-c", program, ranks=4, HOROVOD_TIMELINE=str(tmp_path / "trace.json"))
    traces = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("trace*")}
    assert set(traces) == {"trace.json", "trace.2.json"}
    assert sorted(
        sorted((e["pid"], e["args"]["name"]) for e in named(trace, "ALLREDUCE"))
        for trace in traces.values()
    ) == [[(0, f"allreduce.{name}"), (1, f"allreduce.{name}")] for name in "ab"]


def test_the_size_is_capped_and_the_trace_says_so(tmp_path):
    path = tmp_path / "trace.json"
    with Job("aa", HOROVOD_TIMELINE=str(path), RINGFUSE_TIMELINE_MAX_BYTES="50000") as job:
        job.run(lambda _: [rf.barrier() for _ in range(2000)])
    assert 45_000 < path.stat().st_size <= 50_000
    assert [e["pid"] for e in named(json.loads(path.read_text()), "TIMELINE_CUT")] == [0, 1]
    assert "Rank 1's trace was cut" in succeed(RINGFUSE, "timeline", "summary", path)


def test_a_killed_run_is_readable_and_merges(tmp_path):
    path, part = tmp_path / "trace.json", tmp_path / "trace.json.rank1"
    launcher = SPARING_SURVIVORS
    with Job("aa", launcher=launcher, HOROVOD_TIMELINE=str(path)) as job:
        job.run(lambda rank: (rf.allreduce(1, name="done"), rf.allreduce_async(1, name=f"r{rank}")))
        deadline = time.monotonic() + 60
        while "allreduce.r0" not in path.read_text() or "allreduce.r1" not in part.read_text():
            assert time.monotonic() < deadline, "events were not flushed while the job ran"
            time.sleep(0.05)
        for stage in (signal.SIGSTOP, signal.SIGKILL):
            for pid in job.pids:
                os.kill(pid, stage)
    assert named(json.loads(path.read_text()), "ALLREDUCE", pid=0)
    assert "missing ranks: 1" in succeed(RINGFUSE, "timeline", "summary", path)

    stale = tmp_path / "trace.json.rank2"
    stale.write_text(part.read_text().replace('"run":"', '"run":"1'))
    part.write_text(part.read_text()[:-1] + ',\n{"name":"torn in the mid')
    for _ in range(2):
        assert "holds 2 of 2 ranks" in succeed(RINGFUSE, "timeline", "merge", path)
        assert [e["pid"] for e in named(json.loads(path.read_text()), "ALLREDUCE")] == [0, 1]
    assert sorted(tmp_path.iterdir()) == [path, stale]
    assert "Rank 1 never finished: allreduce.r1" in succeed(RINGFUSE, "timeline", "summary", path)


def test_a_timeline_saved_by_an_editor_reads_the_same(trace, tmp_path):
    edited = tmp_path / "edited.json"
    pretty = json.dumps(json.loads(trace.read_text()), indent=2)
    edited.write_bytes(f"\ufeff\n{pretty}\n\n".replace("\n", "\r\n").encode())
    summary = [RINGFUSE, "timeline", "summary"]
    assert succeed(*summary, edited) == succeed(*summary, trace)


@pytest.mark.parametrize("command", ["summary", "merge"])
def test_other_files_are_refused_and_left_alone(trace, tmp_path, command):
    newer = trace.read_text().replace(
        '"ringfuse_timeline_version":1', '"ringfuse_timeline_version":2'
    )
    bent = trace.read_text().replace('"ranks":3', '"ranks":3.0')
    for text, cause in [
        ("", "not a Ringfuse"),
        ("[1]", "not a Ringfuse"),
        (newer, "format 2"),
        (bent, "malformed"),
    ]:
        path = tmp_path / "other.json"
        path.write_text(text)
        finished = run(RINGFUSE, "timeline", command, path)
        assert (finished.returncode, path.read_text()) == (1, text)
        assert str(path) in finished.stderr
        assert cause in finished.stderr
