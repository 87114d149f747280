"""The rules on the hosts, on samples in the recorded format, and those on steps and threads."""

import itertools
import json
import shutil
import sys
import textwrap
import threading

import numpy as np
import pytest

from jobs import DATA
from profiler_support import START, findings, profile, report, write_samples
from ringfuse import _core
from ringfuse.profiler import SystemMetricsReader
from ringfuse.profiler._format import SLICE, Kind, append_rows, read_rows
from ringfuse.profiler._profile import Profile
from ringfuse.profiler._record.journal import Journal
from ringfuse.profiler._record.sampler import HostFiles
from ringfuse.profiler._samples import Reading

WITH_GPUS = {"cpu0": 80, "cpu1": 80, "wait0": 0, "gpu0": 99, "gpu1": 99, "held0": 80, "held1": 80}
WITHOUT = {"cpu0": 95, "cpu1": 95, "cpu2": 95, "cpu3": 95, "wait0": 0, "memory": 80}
IDLE = {"cpu0": 5, "cpu1": 5, "cpu2": 5, "cpu3": 5}
LOW, BALANCE = "LowGPUUtilization", "LoadBalancing"
CASES = {
    "healthy": (WITH_GPUS, {}, set()),
    "underused": (WITH_GPUS, {"gpu0": 69, "gpu1": 69}, {LOW}),
    "just used enough": (WITH_GPUS, {"gpu0": 71, "gpu1": 71}, set()),
    "swinging": (WITH_GPUS, dict.fromkeys(("gpu0", "gpu1"), lambda _, i: 99 * (i % 9 > 0)), {LOW}),
    "small batch": (
        WITH_GPUS,
        {"cpu0": 9, "gpu0": 50, "gpu1": 50, "held1": 20},
        {LOW, "BatchSize"},
    ),
    "starved": (WITH_GPUS, {"cpu0": 95, "gpu0": 5, "gpu1": 5}, {LOW, "CPUBottleneck"}),
    "disk": (WITH_GPUS, {"wait0": 60, "gpu0": 5, "gpu1": 5}, {LOW, "IOBottleneck"}),
    "uneven, above 98%": (WITH_GPUS, {"gpu0": 100, "gpu1": 75}, {BALANCE}),
    "jump": (WITH_GPUS, {"held0": lambda _, i: 20 + 60 * (i > 1100)}, {"GPUMemoryIncrease"}),
    "jump within the patience": (WITH_GPUS, {"held0": lambda _, i: 20 + 60 * (i > 900)}, set()),
    "healthy host": (WITHOUT, {}, set()),
    "one thread a core": (WITHOUT, {"cpu1": 0, "cpu3": 0}, set()),
    "idle host": (WITHOUT, {**IDLE, "memory": 10}, {LOW, "BatchSize"}),
    "one busy core": (WITHOUT, {**IDLE, "cpu0": 99}, {LOW, "CPUBottleneck"}),
    "host's disk": (WITHOUT, {**IDLE, "wait0": 60}, {LOW, "IOBottleneck"}),
    "uneven hosts": (WITHOUT, dict.fromkeys(IDLE, lambda host, _: 95 - 40 * host), {BALANCE}),
    "leak": (WITHOUT, {"memory": lambda _, i: 75 + i / 100}, {"GPUMemoryIncrease"}),
}


@pytest.mark.parametrize(("base", "changes", "rules"), CASES.values(), ids=CASES)
def test_just_the_right_rules_fire(tmp_path, base, changes, rules):
    write_samples(tmp_path, 1200, ("algo-1", "algo-2"), **{**base, **changes})
    assert {each["rule"] for each in findings(tmp_path)} == rules


def test_parameters_reach_their_rule_in_each_form(tmp_path):
    write_samples(tmp_path, 200, **{**WITH_GPUS, "cpu0": 95, "gpu0": 5, "gpu1": 5})
    [verdict] = json.loads(report(tmp_path, "--json", "--rule", "CPUBottleneck"))
    assert (verdict["status"], "patience" in verdict["message"]) == ("Error", True)
    for rule in (
        ["CPUBottleneck", "patience=100"],
        ["ProfilerReport", "CPUBottleneck_patience=100", "opt_out_telemetry=True"],
        ["ProfilerReport", "custom_rule_parameters={'CPUBottleneck_patience': '100'}"],
    ):
        assert [each["rule"] for each in findings(tmp_path, "--rule", *rule)] == ["CPUBottleneck"]
    [stuck] = findings(tmp_path, "--rule", "MaxInitializationTime", "threshold=1")
    assert "No step has begun in 99.5 s" in stuck["message"]


def test_the_tables_hold_what_the_lines_do(tmp_path):
    files, values = HostFiles(tmp_path, "a.b"), np.random.default_rng(0).integers(100, size=800)
    for index, value in enumerate(values.tolist()):  # Over an hour, and a GPU comes halfway.
        gpus = [Reading("gpu", "gpu0", "GPUUtilization", 7)] * (index >= 400)
        files.add(START + 5 * index, [Reading("cpu", "cpu0", "CPUUtilization", value), *gpus])
    assert [
        e.value for e in SystemMetricsReader(tmp_path).get_events(0, 1e18) if e.type == "cpu"
    ] == list(values)
    tables = sorted(tmp_path.glob("system/tables/*"))
    assert len(tables) == 3
    for damage in (
        lambda: None,
        lambda: tables[0].write_bytes(tables[0].read_bytes()[:-5]),
        tables[1].unlink,
    ):
        damage()
        [host] = Profile(str(tmp_path)).hosts()
        # A table's torn row is lost, and a missing table is not.
        assert len(host.times) >= 799
        np.testing.assert_array_equal(
            host.columns["CPUUtilization"], values[((host.times - START) // 5).astype(int)]
        )
        assert np.nansum(host.columns["GPUUtilization:gpu0"]) == 7 * 400


@pytest.mark.parametrize(
    ("threads", "queuing", "rank", "advice"),
    [
        # On two cores: beside busy programs, with 16 OpenMP threads, and with two threads a rank.
        ((1, 2), 0.76, None, "Something else takes the cores"),
        ((2, 2), 0.88, None, "Something else takes the cores"),
        ((0, 17), 0.87, 1, "Run fewer ranks or threads"),
        ((0, 17), 0.93, 1, "Run fewer ranks or threads"),  # With 6 programs too.
        ((2, 2), 0.5, None, "Run fewer ranks or threads"),
    ],
)
def test_threads_are_blamed_only_for_queuing_that_they_could_cause(
    tmp_path, threads, queuing, rank, advice
):
    run = shutil.copytree(DATA / "profile-1", tmp_path / "run")
    for path in run.glob("framework/workers/*.json"):
        header = json.loads(path.read_text())
        path.write_text(json.dumps({**header, "busy_threads": threads[header["rank"]]}))
        slices = read_rows(str(table := path.with_suffix(".bin"))).copy()
        slices["running"], slices["queued"] = (1 - queuing) / 1000, queuing / 1000
        table.unlink()
        append_rows(table, slices)
    [found] = findings(run, "--rule", "CoreOversubscription")
    assert (found["rank"], advice in found["message"]) == (rank, True), found


def test_the_profilers_own_thread_is_not_among_a_ranks_busy_ones(tmp_path, monkeypatch):
    seconds = itertools.count(0, 1000)
    threads = "1", str(threading.get_native_id())
    monkeypatch.setattr(_core, "thread_times", lambda: dict.fromkeys(threads, (next(seconds), 0)))
    about = {}
    Journal(tmp_path, _core.PhaseTimer(), about)._add_thread_times({Kind.TRAIN})
    assert about["busy_threads"] == 1


def generated_profile(tmp_path, delays=(0, 0), on_gpus=0, sizes=(1, 1), **of_a_step):
    run = shutil.copytree(DATA / "profile-1", tmp_path / "run")
    for path in run.glob("framework/workers/*.json"):
        stored = read_rows(str(table := path.with_suffix(".bin")))
        slices = np.zeros(len(stored), SLICE)
        for name in "kind", "begin", "end", "steps":
            slices[name] = stored[name]
        slices["backward"] = slices["transfers"] = slices["steps"]  # A step takes a second.
        rank = json.loads(path.read_text())["rank"]
        slices["gpu_delay"] = delays[rank] * slices["steps"]
        slices["gpu_transferring"] = on_gpus * slices["steps"]
        slices["bytes"] = slices["network_bytes"] = 1e8 * sizes[rank] * slices["steps"]
        for name, seconds in of_a_step.items():
            slices[name] = seconds * slices["steps"]
        table.unlink()
        append_rows(table, slices)
    return run


def test_threads_that_mostly_wait_for_a_link_do_not_come_before_it(tmp_path):
    on_a_slow_link = {"backward": 0.4, "transfer": 0.6, "transferring": 0.6}
    run = generated_profile(tmp_path, running=0.1, queued=0.3, **on_a_slow_link)
    assert [each["rule"] for each in findings(run)] == [
        "CommunicationBound",
        "CoreOversubscription",
    ]


@pytest.mark.parametrize(
    ("delay", "words"), [(0, "for 40%"), (0.01, "for 40%"), (0.7, "least 70%")]
)
def test_a_job_on_gpus_is_told_of_the_slower_of_its_hosts_and_nccl(tmp_path, delay, words):
    on_the_host = {"backward": 0.6, "transfer": 0.4, "transferring": 0.4}
    run = generated_profile(tmp_path, (delay, delay), 0.8, **on_the_host)
    [found] = findings(run, "--rule", "CommunicationBound")
    assert words in found["message"]


@pytest.mark.parametrize(("compressible", "words"), [(1e8, "--compression int8"), (0, "int4")])
def test_a_job_that_waits_for_a_link_hears_of_the_next_compression(tmp_path, compressible, words):
    on_a_slow_link = {"backward": 0.4, "transfer": 0.6, "transferring": 0.6}
    run = generated_profile(tmp_path, compressible_bytes=compressible, **on_a_slow_link)
    [found] = findings(run, "--rule", "CommunicationBound")
    assert words in found["message"]


def test_gpus_whose_waits_are_not_measured_are_not_called_clear(tmp_path):
    run = generated_profile(tmp_path, (0, 0), 0.5, (1, 1))
    verdicts = {each["rule"]: each for each in json.loads(report(run, "--json"))}
    for rule in "Straggler", "CommunicationBound":
        assert verdicts[rule]["status"] == "Error"
        assert "is not measured" in verdicts[rule]["message"]


@pytest.mark.parametrize(
    ("delays", "transferring", "sizes", "expected"),
    [
        ((0.03, 0.02), 0.5, (1, 1), []),  # The transfers are hidden.
        ((0.32, 0.02), 0.5, (1, 1), [("Straggler", 1, "The GPU of rank 1")]),
        ((0.02, 0.32), 0.5, (1, 1), [("Straggler", 0, "The GPU of rank 0")]),
        ((0.32, 0.02), 0.5, (3, 1), []),  # Two stages of a pipeline.
        ((0.4, 0.4), 0.5, (1, 1), [("CommunicationBound", None, "40% of the time")]),
        ((0.4, 0.4), 0.1, (1, 1), []),  # They take turns at being late.
    ],
)
def test_gpus_that_wait_in_nccl_are_found(tmp_path, delays, transferring, sizes, expected):
    run = generated_profile(tmp_path, delays, transferring, sizes)
    found = findings(run, "--rule", "Straggler", "--rule", "CommunicationBound")
    assert [(each["rule"], each["rank"]) for each in found] == [each[:2] for each in expected]
    assert all(words in each["message"] for each, (*_, words) in zip(found, expected))


def test_recurring_long_steps_are_outliers(tmp_path):
    script = """
        import time, ringfuse as rf
        rf.init()
        for step in range(400):
            with rf.span("forward"): time.sleep(0.15 if step % 30 == 9 else 0.001)
            with rf.span("backward"): pass
    """
    profile(tmp_path, sys.executable, "-c", textwrap.dedent(script), ranks=1)
    [found] = findings(tmp_path, "--rule", "StepOutlier")
    assert found["message"].startswith("14 TRAIN steps take over")
    assert not findings(tmp_path, "--rule", "StepOutlier", "n_outliers=14")


def test_a_script_with_collectives_and_no_steps_is_judged_too(tmp_path):
    script = """
        import time, ringfuse as rf
        rf.init()
        for _ in range(40):
            time.sleep(0.05 if rf.rank() == 2 else 0.005)
            rf.allreduce(1.0)
    """
    profile(tmp_path, sys.executable, "-c", textwrap.dedent(script), ranks=3)
    first = findings(tmp_path, "--rule", "Straggler")[0]
    assert (first["rank"], "ms a second late" in first["message"]) == (2, True)
