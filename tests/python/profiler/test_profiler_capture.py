"""What `ringfuse run --profile` records."""

import json
import math
import os
import pstats
import signal
import sys
import textwrap
from unittest import mock

import pynvml
import pytest

from jobs import RINGFUSE, SCRIPTS, run
from profiler_support import PLANTED, events, profile, report
from ringfuse._base.cgroup import Cgroup
from ringfuse.profiler import SystemMetricsReader
from ringfuse.profiler._config import parse
from ringfuse.profiler._record import probe

WINDOWS = {
    "DetailedProfilingConfig": '{"StartStep": 1, "NumSteps": 2, }',
    "DataLoaderProfilingConfig": '{"startstep": 1, "MetricsRegex": "getnext", }',
    "PythonProfilingConfig": {"StartStep": 4, "cProfileTimer": "off_cpu_time"},
}
OPERATORS = {"torch": "aten::addmm", "tensorflow": "MatMul"}


def python(script):
    return sys.executable, "-c", textwrap.dedent(script)


@pytest.mark.quick_only("torch")
@pytest.mark.parametrize("framework", OPERATORS)
def test_each_sleep_is_in_its_own_phase_and_the_windows_have_their_details(tmp_path, framework):
    folder, command = tmp_path / "run", (sys.executable, SCRIPTS / "profiler_phases.py", framework)
    config, quiet = {"ProfilingParameters": WINDOWS}, {"CUDA_VISIBLE_DEVICES": ""}
    profile(folder, *command, tmp_path / "expected", ranks=1, config=config, **quiet)

    steps, expected = events(folder, "step"), json.loads((tmp_path / "expected").read_text())
    assert [each.event_name for each in steps] == [f"Step:ModeKeys.{e[1]}" for e in expected]
    for step, (case, _, least) in zip(steps[1::3], expected[1::3]):  # Each case's middle step.
        assert all(step.event_args[p] > 0.95e6 * seconds for p, seconds in least.items()), (
            case,
            step,
        )

    products = [e for e in events(folder, "operator") if e.event_name == OPERATORS[framework]]
    assert products
    assert all(steps[1].start_time < each.start_time < steps[2].end_time for each in products)
    [fetch] = events(folder, "loader")
    assert steps[1].start_time <= fetch.start_time < fetch.end_time <= steps[1].end_time
    [stats] = folder.glob("framework/*/cprofile/*/step-4/python_stats")
    assert "<built-in method time.sleep>" in {name for *_, name in pstats.Stats(str(stats)).stats}
    assert ("inside XLA" in " ".join(report(folder).split())) == (framework == "tensorflow")


def test_the_trace_has_all_ranks_and_hosts_on_one_clock(tmp_path):
    # Rank 1 stands for a host whose clock is 7 s ahead.
    script = """
        import os, runpy, sys, time
        os.environ["SM_CURRENT_HOST"] = f"host{os.environ['HOROVOD_RANK']}"
        if os.environ["HOROVOD_RANK"] == "1":
            time.time = lambda real=time.time: real() + 7
        sys.argv = sys.argv[1:]
        runpy.run_path(sys.argv[0])
    """
    config = {"ProfilingIntervalInMilliseconds": 100}
    profile(tmp_path / "run", *python(script), PLANTED[1], "cnn", "rank", 30, config=config)
    report(tmp_path / "run", "--trace", tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    def ends(rank):
        own = [e for e in trace if (e.get("cat"), e["pid"]) == ("collective", rank)]
        return [each["ts"] + each["dur"] for each in own if each["args"]["bytes"] > 1 << 20]

    assert len(ends(0)) == len(ends(1)) == 10
    assert max(abs(first - second) for first, second in zip(ends(0), ends(1))) < 1e6
    names = {each["name"] for each in trace}
    assert {"data", "forward", "backward", "waiting", "transfer", "CPU (%)", "Memory (%)"} <= names


def test_the_settings_change_while_it_runs(tmp_path):
    script = """
        import glob, json, os, sys, time, ringfuse as rf
        rf.init()
        def steps_until(pattern, config):
            json.dump(config, open(sys.argv[1] + ".json", "w"))
            while not glob.glob(f"{sys.argv[1]}/{pattern}"):
                with rf.span("data"): pass
                with rf.span("forward"): time.sleep(0.01)
        window = {"PythonProfilingConfig": {"ProfilerName": "pyinstrument", "Duration": 0.1}}
        steps_until("framework/*/pyinstrument/*/*/*.json", {"ProfilingParameters": window})
        steps_until("system/incremental/*/*", {"ProfilingIntervalInMilliseconds": 100})
    """
    folder = tmp_path / "run"
    profile(
        folder, *python(script), folder, ranks=1, config={"ProfilingIntervalInMilliseconds": 60000}
    )
    assert "sleep" in next(folder.rglob("python_stats.json")).read_text()
    samples = SystemMetricsReader(folder).get_events(0, math.inf)
    cores = {each.name for each in samples if each.dimension == "CPUUtilization"}
    assert 1 <= len(cores) <= len(os.sched_getaffinity(0))
    assert {"MemoryUsedPercent", "ReceiveBytesPerSecond"} <= {each.name for each in samples}


@pytest.mark.full
def test_a_killed_run_in_s3_says_what_is_missing(s3, tmp_path, monkeypatch):
    script = """
        import os, pathlib, time, ringfuse as rf
        rf.init()
        find = pathlib.Path(os.environ["TMPDIR"]).glob
        while not (any(find("*/framework/workers/*.json")) and any(find("*/system/*/*/*.json"))):
            with rf.span("data"): pass
            with rf.span("forward"): time.sleep(0.01)
        os.kill(os.getpid(), 9)  # Between two of the uploader's passes.
    """
    uri, launch = "s3://demo/killed", (RINGFUSE, "run", "--gloo", "-np", 1)
    # With a long grace period, since a busy machine may take long to send it.
    options = "--stop-grace-seconds", 60, "--profile", uri
    ended = run(*launch, *options, *python(script), TMPDIR=str(tmp_path))
    assert ended.returncode == 128 + signal.SIGKILL, ended.stderr
    assert not list(tmp_path.glob("ringfuse-upload-*"))
    assert s3.keys("killed/system/incremental/")
    monkeypatch.chdir(tmp_path)
    assert "The last steps of rank 0 are missing: the process was killed" in report(uri)
    again = run(RINGFUSE, "run", "-np", 1, "--profile", uri, "true")
    assert (again.returncode, "already holds" in again.stderr) == (1, True)


def test_training_goes_on_when_nothing_can_be_written(tmp_path):
    script = """
        import sys, time, ringfuse as rf
        open(sys.argv[1] + "/framework", "w")
        rf.init()
        for _ in range(120):
            with rf.span("data"): pass
            with rf.span("forward"): time.sleep(0.01)
    """
    ended = run(RINGFUSE, "run", "-np", 1, "--profile", tmp_path, *python(script), tmp_path)
    assert (ended.returncode, ended.stderr.count("no longer profiled")) == (0, 1), ended.stderr


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"DetailedProfillingConfig": "{}"}, "the nearest is DetailedProfilingConfig"),
        ({"DetailedProfilingConfig": '{"StartStep": -1}'}, "StartStep must be a whole number"),
        ({"DetailedProfilingConfig": "__import__('os')"}, "not valid JSON"),
        ({"PythonProfilingConfig": '{"ProfilerName": "yappi"}'}, "cprofile, pyinstrument"),
        ({"PythonProfilingConfig": '{"Duration": "soon"}'}, "a number of seconds"),
        ({"DataloaderProfilingConfig": '{"MetricsRegex": "("}'}, r"\("),
    ],
)
def test_a_bad_config_is_refused(parameters, cause):
    with pytest.raises(ValueError, match=cause):
        parse({"ProfilingParameters": parameters})


def test_an_endless_interval_and_a_file_for_the_folder_are_refused():
    with pytest.raises(ValueError, match="at most 60000"):
        parse({"ProfilingIntervalInMilliseconds": 10**400})
    refused = run(RINGFUSE, "run", "-np", 1, "--profile", __file__, "true")
    assert (refused.returncode, "is a file" in refused.stderr) == (1, True)


def test_a_pattern_is_kept_as_it_is_and_two_kinds_of_window_turn_one_off():
    windows = {
        "DATALOADERPROFILINGCONFIG": '{"MetricsRegex": "Get{1,}, }",}',
        "DetailedProfilingConfig": '{"StartStep": 5, "DurationInSeconds": 1}',
    }
    settings = parse({"profilingparameters": windows})
    assert settings.windows["DataloaderProfilingConfig"].pattern == "Get{1,}, }"
    assert "DetailedProfilingConfig" not in settings.windows
    assert "both by step and by time" in settings.warnings[0]


CGROUPS = {
    "version 2": {
        "../../../proc/self/cgroup": "0::/pod/job",
        "pod/job/cpu.max": "max 100000",
        "pod/job/memory.max": "max",
        "pod/cpu.max": "50000 100000",
        "pod/cpu.stat": "usage_usec 3000000\nuser_usec 1",
        "pod/memory.max": "1000",
        "pod/memory.current": "700",
        "pod/memory.stat": "anon 1\ninactive_file 450",
    },
    "version 1, in a container": {
        "../../../proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/",
        "cpu/cpu.cfs_quota_us": "50000",
        "cpu/cpu.cfs_period_us": "100000",
        "cpuacct/cpuacct.usage": "3000000000",
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.usage_in_bytes": "700",
        "memory/memory.stat": "total_inactive_file 450",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_a_cgroups_limits_stand_for_the_hosts(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (path := tmp_path / "sys/fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert (Cgroup(tmp_path).cores, Cgroup(tmp_path).used_seconds()) == pytest.approx((0.5, 3))
    monkeypatch.setattr(probe, "Cgroup", lambda _: Cgroup(tmp_path))
    readings = {(each.name, each.dimension): each.value for each in probe.Probe([]).read()}
    assert readings["MemoryUsedPercent", ""] == 25
    assert [name for name, dimension in readings if dimension == "CPUUtilization"] == ["cpu0"]


def test_a_part_of_a_gpu_is_found_by_its_uuid(monkeypatch):
    nvml = mock.Mock(NVMLError=pynvml.NVMLError, **{"nvmlDeviceGetCount.return_value": 1})
    nvml.nvmlDeviceGetUUID.return_value = "GPU-whole"
    nvml.nvmlDeviceGetUtilizationRates.side_effect = pynvml.NVMLError_NotSupported()
    part = nvml.nvmlDeviceGetHandleByUUID("MIG-part")
    nvml.nvmlDeviceGetMemoryInfo = lambda gpu: mock.Mock(used=1, total=4 if gpu is part else 40)
    monkeypatch.setattr(probe, "pynvml", nvml)
    readings = [each[2:] for each in probe.Probe(["MIG-part"]).read() if each[0] == "gpu"]
    assert readings == [("GPUMemoryUtilization", 25)]
