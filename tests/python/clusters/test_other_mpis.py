"""Open MPI 5, MPICH and Intel MPI, with the build that runs under Open MPI 4.1."""

import json
import sys

import pytest

from clusters import OTHER_MPIS, SUM, told, variables_for_mpi
from job_support import Jobs, write_files
from jobs import RINGFUSE, needs_root, run, succeed
from namespaces import (
    NAME,
    TESTHOSTS,
    add_docker_bridge,
    captured_traffic,
    made_hosts,
    stand_in_for_ssh,
)
from test_secrets import MARKERS, TELLS_ALL, assert_nothing_leaked

LIBRARIES = {"openmpi5": "Open MPI v5", "mpich": "MPICH", "intel": "Intel(R) MPI"}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
others = pytest.mark.parametrize("name", OTHER_MPIS)


@pytest.mark.full
@others
@pytest.mark.parametrize("launcher", ["mpirun", "ringfuse"])
def test_a_job_uses_the_library_of_its_launcher(name, launcher):
    variables = {**variables_for_mpi(name), **AS_ROOT}
    start = [RINGFUSE, "run"]
    if launcher == "mpirun" and name != "intel":  # Intel's is a script that needs the PATH.
        start = [variables.pop("PATH").partition(":")[0] + "/mpirun"]
    elif launcher == "mpirun":
        start = ["mpirun"]
    bench = RINGFUSE, "bench", "--json", "--no-resnet", "--min-bytes=1K", "--max-bytes=1K"
    printed = succeed(*start, "-np", 2, *bench, **variables)
    assert json.loads(printed[printed.index("{") :])["mpi"].startswith(LIBRARIES[name])


@pytest.mark.full
@others
def test_the_launcher_drives_it_between_hosts_and_leaks_nothing(name, tmp_path):
    needs_root()
    variables = {**variables_for_mpi(name), **NAME, "MARKER": MARKERS["environment"]}
    variables["PATH"] = f"{tmp_path}:{variables['PATH']}"
    stand_in_for_ssh(tmp_path)
    write_files(tmp_path, {"train.py": TELLS_ALL})
    start = TESTHOSTS, "host1", RINGFUSE, "run", "-p", 2222, "-np", 4, "-H", "host2:1,host1:3"
    with made_hosts(2):
        for host in "host1", "host2":
            add_docker_bridge(host)
        places = told(succeed(*start, SUM, "LOCAL_RANK HOST", HOST="mine", **variables))
        with captured_traffic(tmp_path) as traffic:
            words = sys.executable, "train.py", MARKERS["argument"]
            printed = succeed(*start, *words, cwd=tmp_path, **variables)
    assert places == [["host2", "mpi", "0", None], *(["host1", "mpi", n, "mine"] for n in "012")]
    assert "-p 2222" in (tmp_path / "ssh.log").read_text()
    assert_nothing_leaked(traffic, printed, [])


@pytest.mark.full
@others
def test_a_rank_that_fails_is_named(name):
    program = "import ringfuse as rf; rf.init(); assert rf.rank() == 0, 'mine'; rf.barrier()"
    ended = run(RINGFUSE, "run", "-np", 2, sys.executable, "-c", program, **variables_for_mpi(name))
    assert ended.returncode == 1
    assert "ringfuse run: mpirun failed: rank 1 " in ended.stderr
    assert ended.stderr.endswith("AssertionError: mine\n")


@pytest.mark.full
@others
def test_only_rank_0_gets_the_input(name):
    line = f"echo word | {RINGFUSE} run -np 2 wc -w"
    printed = succeed("sh", "-c", line, **variables_for_mpi(name))
    assert sorted(printed.split()) == ["[1,0]<stdout>:1", "[1,1]<stdout>:0"]


@pytest.mark.full
@others
def test_a_training_job_runs_under_it(name, tmp_path):
    script = """
        import os, numpy, ringfuse as rf
        rf.init()
        print("got", rf.allreduce(numpy.ones(1), op=rf.Sum), rf.mpi_enabled(), os.environ["WORD"])
    """
    mpi = {"enabled": True, "custom_mpi_options": "--mca btl ^openib -x WORD=mine"}
    printed = Jobs(tmp_path, **variables_for_mpi(name)).run(script, 2, distribution={"mpi": mpi})
    assert printed.count("got [2.] True mine") == 2
    assert ("--mca btl '^openib' is left out" in printed) == (name != "openmpi5")


def test_an_unknown_mpirun_is_not_passed_over_in_silence(tmp_path):
    write_files(tmp_path, {"mpirun": "#!/bin/sh\necho Other 1.0\n"})
    (tmp_path / "mpirun").chmod(0o755)
    ended = run(RINGFUSE, "run", "-np", 2, *SUM.split(), PATH=str(tmp_path))
    assert [transport for _, transport in told(ended.stdout)] == ["tcp", "tcp"]
    assert "using TCP and not MPI" in ended.stderr


@pytest.mark.parametrize(
    ("library", "message"),
    [("/no/libmpi.so", "no MPI library loads (/no/libmpi.so"), ("libm.so.6", "neither Open MPI's")],
)
def test_a_library_that_is_no_mpi_is_named(library, message):
    assert message in run(*SUM.split(), ranks=2, RINGFUSE_MPI_LIBRARY=library).stderr
