"""What the launcher makes of its flags and files, before it starts anything."""

import dataclasses

import pytest

from ringfuse._cli import run as cli
from ringfuse._launch.hosts import parse_hosts, place_ranks, read_hostfile
from ringfuse._launch.mpi.command import mpirun_command

CONFIG = """\
controller: gloo
params: {fusion_threshold_mb: 32, cycle_time_ms: 2.5, cache_capacity: 0, torus_allreduce: yes,
         hierarchical_allreduce: true, hierarchical_allgather: False}
autotune: {enabled: true, log_file: a b.csv, warmup_samples: 5, steps_per_sample: 20,
           bayes_opt_max_samples: 50, gaussian_process_noise: 0.9}
timeline:
  filename: 010  # Text, not a number.
  mark_cycles: true
stall_check: {enabled: false, warning_time_seconds: 120, shutdown_time_seconds: 240}
library_options: {mpi_threads_disable: true, num_nccl_streams: 2, thread_affinity: "1,3",
                  gloo_timeout_seconds: 60}
logging: {level: info, with_timestamp: false}
"""
FLAGS = """--gloo --fusion-threshold-mb 32 --cycle-time-ms=2.5 --cache-capacity 0 --torus-allreduce
--hierarchical-allreduce --no-hierarchical-allgather --autotune --autotune-warmup-samples 5
--autotune-steps-per-sample 20 --autotune-bayes-opt-max-samples 50 --timeline-filename 010
--autotune-gaussian-process-noise 0.9 --timeline-mark-cycles --no-stall-check --log-level INFO
--stall-check-warning-time-seconds 120 --stall-check-shutdown-time-seconds 240 --num-nccl-streams 2
--mpi-threads-disable --thread-affinity 1,3 --gloo-timeout-seconds 60 --log-without-timestamp"""
VARIABLES = """CONTROLLER=gloo;FUSION_THRESHOLD=33554432;CYCLE_TIME=2.5;CACHE_CAPACITY=0
TORUS_ALLREDUCE=1;HIERARCHICAL_ALLREDUCE=1;HIERARCHICAL_ALLGATHER=0;AUTOTUNE=1;AUTOTUNE_LOG=a b.csv
AUTOTUNE_WARMUP_SAMPLES=5;AUTOTUNE_STEPS_PER_SAMPLE=20;AUTOTUNE_BAYES_OPT_MAX_SAMPLES=50
AUTOTUNE_GAUSSIAN_PROCESS_NOISE=0.9;TIMELINE=010;TIMELINE_MARK_CYCLES=1;STALL_CHECK_DISABLE=1
STALL_CHECK_TIME_SECONDS=120;STALL_SHUTDOWN_TIME_SECONDS=240;MPI_THREADS_DISABLE=1;LOG_LEVEL=INFO
NUM_NCCL_STREAMS=2;THREAD_AFFINITY=1,3;GLOO_TIMEOUT_SECONDS=60;LOG_HIDE_TIME=1"""
EXPECTED = dict(f"HOROVOD_{v}".split("=") for v in VARIABLES.replace("\n", ";").split(";"))


@pytest.fixture(autouse=True)
def _no_name_lookups(monkeypatch):
    def unknown(name):
        raise OSError(name)

    monkeypatch.setattr("socket.gethostbyname", unknown)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "file").write_bytes(text.encode())
        return str(tmp_path / "file")

    return save


def plan_of(*arguments, command=("true",)):
    parser = cli._make_parser("horovodrun")
    return cli._make_plan(cli._parse(parser, ["-np", "3", *arguments, *command]), {})


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb slots=1\n",
        "\ufeff# Ours\r\n\r\na slots=2  # big\r\n\tb\tSLOTS = 1 max_slots=8\r\n\r\n",
        "a:2\rb : 1",
    ],
)
def test_a_hostfile_may_be_untidy(saved, text):
    assert read_hostfile(saved(text)) == parse_hosts("a:2, b:1,") == [("a", 2), ("b", 1)]


@pytest.mark.parametrize("line", ["b", "b slots=two", "b:-1", "-oProxyCommand=x:1", "b;c:1"])
def test_a_bad_hostfile_line_is_named(saved, line):
    with pytest.raises(ValueError, match="line 2: expected HOST:N or HOST slots=N"):
        read_hostfile(saved(f"a:1\n{line}\n"))


def test_endless_files_are_refused():
    for flag in ("--hostfile", "--config-file"):
        with pytest.raises(ValueError, match="/dev/zero is"):
            plan_of(flag, "/dev/zero")


def test_ranks_fill_the_hosts_in_order():
    hosts = place_ranks(parse_hosts("b:1,idle:0,localhost:2,B:1,c:5,d:1"), 5)
    assert [(host.name, list(host.ranks), host.is_local) for host in hosts] == [
        ("b", [0, 1], False),
        ("localhost", [2, 3], True),
        ("c", [4], False),
    ]
    with pytest.raises(ValueError, match="3 ranks do not fit in the hosts' 2 slots"):
        plan_of("-H", "a:1,b:1")


def test_a_rank_is_told_where_it_stands():
    plan = plan_of("--gloo", "-H", "a:1,b:2")
    # The host; then the rank and size in the job, on the host, and across hosts.
    told = [" ".join(plan.variables_of(rank).values()) for rank in range(3)]
    assert told == ["a 0 3 0 1 0 2", "b 1 3 0 2 1 2", "b 2 3 1 2 0 1"]


def test_flags_and_the_file_set_the_same_variables(saved):
    assert plan_of(*FLAGS.split(), "--autotune-log-file", "a b.csv").variables == EXPECTED
    for text in (CONFIG, "\ufeff" + CONFIG.replace("\n", "\r\n").replace("params", "Params")):
        assert plan_of("--config-file", saved(text)).variables == EXPECTED


def test_flags_win_over_the_file_and_the_environment(saved, monkeypatch):
    monkeypatch.setenv("RINGFUSE_FUSION_THRESHOLD", "7")
    plan = plan_of("--fusion-threshold-mb", "0", "--stall-check", "--config-file", saved(CONFIG))
    environment = plan.local_environment()
    assert environment["HOROVOD_FUSION_THRESHOLD"] == "0"
    assert environment["HOROVOD_STALL_CHECK_DISABLE"] == "0"
    assert "RINGFUSE_FUSION_THRESHOLD" not in environment


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params: {cycle_time_ms: -1}", "params.cycle_time_ms is '-1', but it must be a number"),
        ("autotune: {gaussian_process_noise: 2}", "from 0 to 1"),
        ("controller: nccl", "mpi or gloo"),
        ("timeline: {filename: [a]}", "a single value"),
        ("- params", "must hold sections"),
        ("params: {", "not valid YAML"),
        ("[" * 5000, "not valid YAML"),
    ],
    ids=range(7),
)
def test_a_bad_setting_is_named(saved, text, message):
    with pytest.raises(ValueError, match=message):
        plan_of("--config-file", saved(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params: {cache_capacity: 1, cache_capacity: 2}", "key cache_capacity is given twice"),
        ("params: {cache_capacity: 1}\nparams: {cycle_time_ms: 2}", "key params is given twice"),
        ("params: {cache_capacity: 1, Cache-Capacity: 2}", "params.cache_capacity is given twice"),
        ("logging: {with_timestamp: true, hide_timestamp: true}", "hide_timestamp contradicts"),
        ("timeline: {filenmae: a.json}", "the nearest is timeline.filename"),
    ],
)
def test_no_setting_vanishes(saved, text, message):
    with pytest.raises(ValueError, match=message):
        plan_of("--config-file", saved(text))


def test_an_unknown_setting_is_a_warning(saved, capsys):
    assert plan_of("--config-file", saved("params: {fusion: 1}\ntimeline:")).variables == {}
    assert "'params.fusion'" in capsys.readouterr().err


def test_the_command_starts_at_the_first_word_that_is_no_option():
    command = ["python", "--no", "-np", "--", "-h", "-pre", "", "--min-np"]
    assert plan_of("--mpi-args", "-x A", "--verbose", command=command).command == command
    assert plan_of("--", command=command).command == command


def test_elastic_flags_give_the_limits_and_every_slot():
    flags = "--min-num-proc 1 --max-np 5 --reset-limit 0 --elastic-timeout 7 -H localhost:9"
    plan = plan_of(*flags.split(), "--blacklist-cooldown-range", "3", "4")
    limits = plan.elastic
    assert (limits.min_size, limits.max_size, limits.reset_limit, limits.timeout) == (1, 5, 0, 7)
    assert list(limits.cooldown_range) == [3, 4]
    assert (len(plan.hosts[0].ranks), plan.use_mpi) == (9, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-np 9", "need --min-np or --host-discovery-script"),
        ("--min-np 9", "--min-np <= -np <= --max-np must hold"),
        ("--min-np 1 --max-np 0", "--min-np <= -np <= --max-np must hold"),
        ("--min-np 1 --reset-limit -1", "--reset-limit must be at least 0"),
        ("--min-np 1 --blacklist-cooldown-range 5 2", "1 <= LO <= HI"),
        ("--min-np 1 --mpi", "cannot use MPI"),
        ("--host-discovery-script a -H localhost:9", "not both"),
    ],
)
def test_elastic_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        plan_of(*flags.split())


@pytest.mark.parametrize("flags", [["-i", "a key"], ["-i", "$(a)"], ["--network-interface", '"a']])
def test_open_mpi_gets_nothing_that_a_remote_shell_would_read(flags):
    plan = dataclasses.replace(plan_of("--gloo", *flags), use_mpi=True)
    with pytest.raises(ValueError, match="Open MPI cannot pass on"):
        mpirun_command(plan, "slots", "contact")
