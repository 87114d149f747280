"""What the build says of itself."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import ringfuse as rf
from jobs import RINGFUSE, run, succeed


def checks_in(ended):
    report = json.loads(ended.stdout)
    assert report["ok"] == (ended.returncode == 0)
    return {check["name"]: check for check in report["checks"]}


def test_a_sound_installation_passes():
    ended = run(RINGFUSE, "doctor", "--json", OMPI_MCA_btl_tcp_if_include="lo")
    assert ended.returncode == 0, ended.stdout
    checks = checks_in(ended)
    assert checks["self-test mpi"]["status"] == checks["self-test tcp"]["status"] == "ok"
    assert checks["mpirun"]["detail"].split()[2] in succeed("mpirun", "--version")


def test_a_bad_setting_fails_with_its_cause_and_fix():
    ended = run(RINGFUSE, "doctor", HOROVOD_FUSION_THRESHOLD="lots", PATH="/nowhere")
    assert ended.returncode == 1
    *_, failure, fix = ended.stdout.splitlines()
    assert failure.startswith("failed  self-test tcp")
    assert "HOROVOD_FUSION_THRESHOLD is 'lots'" in failure
    assert fix.strip() == "fix: correct that variable, or unset it"


def test_a_build_without_mpi_says_so_and_launches_over_tcp(tmp_path):
    without_mpi = shutil.ignore_patterns("libringfuse_mpi*")
    shutil.copytree(Path(rf.__file__).parent, tmp_path / "ringfuse", ignore=without_mpi)
    command = [sys.executable, "-m", "ringfuse"]
    checks = checks_in(run(*command, "doctor", "--json", cwd=tmp_path))
    assert (checks["mpi module"]["status"], checks["self-test tcp"]["status"]) == ("absent", "ok")
    assert "RINGFUSE_WITH_MPI" in checks["mpi module"]["fix"]
    assert "Controllers:\n    [ ] MPI\n    [X] Gloo" in succeed(
        *command, "run", "-cb", cwd=tmp_path
    )
    assert succeed(*command, "run", "-np", 1, "echo", cwd=tmp_path) == "[0]<stdout>:\n"
    assert (
        "this build has none"
        in run(*command, "run", "--mpi", "-np", 1, "echo", cwd=tmp_path).stderr
    )


def test_features_answer_before_init():
    assert (rf.mpi_built(), rf.gloo_built()) == (True, True)
    assert (rf.ddl_built(), rf.ccl_built(), rf.rocm_built()) == (False, False, False)
    with pytest.raises(ValueError, match="has not been initialized"):
        rf.mpi_threads_supported()
