"""Real Slurm, on two test hosts that have no ssh."""

import re
import sys
import tempfile
from pathlib import Path

import pytest

from clusters import OTHER_MPIS, SUM, real_slurm, told, variables_for_mpi
from job_support import MPI, Jobs, channel, eventually, write_files
from jobs import RINGFUSE, TIMEOUT, needs_root, run, succeed
from namespaces import TESTHOSTS, captured_traffic, made_hosts
from test_secrets import MARKERS, TELLS_ALL, assert_nothing_leaked
from test_signals import SCRIPT

pytestmark = pytest.mark.full
both = pytest.mark.parametrize("controller", ["mpi", "gloo"])


@pytest.fixture(scope="module")
def daemons():
    needs_root()
    with tempfile.TemporaryDirectory() as folder, made_hosts(2):
        Path(folder).chmod(0o755)  # As munge requires.
        with real_slurm(Path(folder)) as variables:
            yield variables


@pytest.fixture
def slurm(daemons, tmp_path):
    def on_host1(*words, timeout=TIMEOUT, **variables):
        variables = {"RINGFUSE_HOME": str(tmp_path / "home"), **daemons, **variables}
        ended = run(TESTHOSTS, "host1", *words, cwd=tmp_path, timeout=timeout, **variables)
        return ended.stdout + ended.stderr

    yield on_host1
    on_host1("scancel --user=root")
    eventually(lambda: not on_host1("squeue --noheader"))


def batch(slurm, options, line, **variables):
    """The job's output."""
    return slurm(f"sbatch --wait -o log {options} --wrap '{line}'; cat log", **variables)


@pytest.mark.parametrize(("option", "transport"), [("", "tcp"), ("--mpi=pmix", "mpi")])
def test_srun_starts_a_job_twice_in_one_step(slurm, tmp_path, option, transport):
    line = f"sh -c '{SUM} && {SUM}'" if transport == "tcp" else SUM
    printed = slurm(f"srun {option} -N2 --ntasks-per-node=2 {line}")
    assert printed.count("told") == (2 if transport == "tcp" else 1)
    assert told(printed) == [[f"host{number}", transport] for number in "1122"]
    assert not list(tmp_path.glob("home/rendezvous/*"))


def test_srun_with_no_shared_home_says_to_use_pmix(slurm):
    line = f"sh -c 'RINGFUSE_HOME=$PWD/$SLURM_PROCID {SUM}'"
    printed = slurm(f"srun -N2 -n2 {line}", RINGFUSE_INIT_TIMEOUT_SECONDS="2")
    assert re.search(r"no word from rank 1 .*`srun --mpi=pmix`", printed)


@both
@pytest.mark.parametrize(
    ("allocation", "size", "hosts"),
    [
        ("-n1 -c4", "-np 4", "1111"),
        ("-N2 --ntasks-per-node=2", "", "1122"),
        ("-N2 -c3", "-np 5", "11122"),
    ],
)
def test_the_launcher_uses_the_allocation(slurm, controller, allocation, size, hosts):
    printed = batch(slurm, allocation, f"{RINGFUSE} run --{controller} {size} {SUM}")
    assert told(printed) == [[f"host{each}", controller.replace("gloo", "tcp")] for each in hosts]


@both
def test_salloc_from_a_host_outside_the_allocation(slurm, controller):
    printed = slurm(f"salloc -w host2 -n2 {RINGFUSE} run --{controller} {SUM}")
    assert told(printed) == [["host2", controller.replace("gloo", "tcp")]] * 2


@pytest.mark.parametrize("way", ["--gloo", "--mpi", *OTHER_MPIS])
def test_each_host_keeps_its_own_variables_and_no_rank_is_a_task(slurm, way):
    variables = variables_for_mpi(way) if way in OTHER_MPIS else {}
    flag = "--mpi" if variables else way
    line = f"salloc -N2 {RINGFUSE} run {flag} -np 3 {SUM} CUDA_VISIBLE_DEVICES SLURM_PROCID"
    facts = told(slurm(line, CUDA_VISIBLE_DEVICES="3", **variables))
    transport = "tcp" if way == "--gloo" else "mpi"
    assert facts == [*[["host1", transport, "3", None]] * 2, ["host2", transport, None, None]]


def test_torch_distributed_joins_under_plain_srun(slurm, tmp_path):
    program = "import ringfuse.torch, torch, torch.distributed as dist\n"
    program += "dist.init_process_group('ringfuse')\n"
    program += "dist.all_reduce(one := torch.ones(1)); print('sum', one.item())"
    write_files(tmp_path, {"train.py": program})
    assert slurm(f"srun -N2 -n2 {sys.executable} train.py").count("sum 2.0") == 2


def test_a_launcher_that_srun_starts_stays_on_its_host(slurm):
    printed = batch(slurm, "-N2", f"srun {RINGFUSE} run -np 2 {SUM}")
    jobs = sorted(map(told, re.findall("told .*", printed)))
    assert jobs == [[[host, "mpi"]] * 2 for host in ("host1", "host2")]


@pytest.mark.parametrize("ending", ["scancel mpi", "scancel gloo", "limit gloo"])
def test_the_ranks_have_their_grace_when_slurm_ends_the_job(slurm, tmp_path, ending):
    cause, controller = ending.split()
    write_files(tmp_path, {"train.py": SCRIPT, "log": ""})
    line = f"{RINGFUSE} run --{controller} --stop-grace-seconds 15 {sys.executable} train.py"
    job = slurm(f"sbatch --parsable -N2 -t1 -o log --wrap '{line}'", DELAY="3").strip()
    log = tmp_path / "log"
    eventually(lambda: log.read_text().count("ready") == 2)
    if cause == "scancel":
        slurm("scancel", job)
    slurm(f'while [ -n "$(squeue -h -j {job})" ]; do sleep 0.5; done', timeout=240)
    assert log.read_text().count("saved after SIGTERM") == 2, log.read_text()
    assert ("DUE TO TIME LIMIT" in log.read_text()) == (cause == "limit")


ELASTIC = """
import os, socket, ringfuse as rf, ringfuse.elastic as elastic
rf.init()
@elastic.run
def train(state):
    while state.step < 6:
        if state.step == 3 and rf.size() == 4 and rf.rank() == 3:
            os.kill(os.getpid(), 9)
        state.sizes, state.step = [*state.sizes, int(rf.allreduce(1, op=rf.Sum))], state.step + 1
        state.commit()
    print(socket.gethostname(), state.sizes)
train(elastic.ObjectState(step=0, sizes=[]))
"""


def test_an_elastic_job_trains_on(slurm, tmp_path):
    write_files(tmp_path, {"train.py": ELASTIC})
    printed = batch(
        slurm, "-N2 -n4 --ntasks-per-node=2", f"{RINGFUSE} run --min-np 2 {sys.executable} train.py"
    )
    assert sorted(re.findall(r"(host\d) \[4, 4, 4, 3, 3, 3\]", printed)) == [
        "host1",
        "host1",
        "host2",
    ]


@pytest.mark.parametrize("kind", ["--mpi", "--gloo", "--min-np=2"])
def test_a_launch_shows_nothing_to_the_network(slurm, tmp_path, kind):
    """salloc runs the launcher here. sbatch itself would send the environment to the controller."""
    write_files(tmp_path, {"train.py": TELLS_ALL})
    line = f"salloc -N2 {RINGFUSE} run {kind} {sys.executable} train.py {MARKERS['argument']}"
    with captured_traffic(tmp_path) as traffic:
        printed = slurm(line, MARKER=MARKERS["environment"])
    assert_nothing_leaked(traffic, printed, [])


def test_a_training_job_runs_and_shows_nothing_to_the_network(daemons, tmp_path):
    write_files(tmp_path, {"data/file": MARKERS["data"]})
    jobs = Jobs(tmp_path, [TESTHOSTS, "host1", "salloc -N2"], **daemons)
    with captured_traffic(tmp_path) as traffic:
        printed = jobs.run(
            TELLS_ALL,
            2,
            {"word": MARKERS["argument"]},
            distribution=MPI,
            Environment={"MARKER": MARKERS["environment"]},
            InputDataConfig=[channel("a", "data")],
            CheckpointConfig={"S3Uri": "kept"},
        )
    assert_nothing_leaked(traffic, printed, ["data"])
    assert jobs.stored() == dict.fromkeys("01", MARKERS["model"])


def test_the_doctor_checks_the_allocation(daemons):
    printed = succeed(TESTHOSTS, "host1", "salloc -N2", RINGFUSE, "doctor", **daemons)
    assert re.search(r"ok +link host2 +to host1: [\d,]+ Mbit/s", printed)
