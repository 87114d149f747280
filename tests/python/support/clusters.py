"""Real Slurm on test hosts, other MPIs, the wheel, and a job that tells where it ran."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from job_support import eventually
from jobs import INSTALL_SECONDS, ROOT, SCRIPTS, run, succeed
from namespaces import NAME, TESTHOSTS

SUM = f"{sys.executable} {SCRIPTS / 'sum_and_tell.py'}"
OTHER_MPIS = "openmpi5", "mpich", "intel"

SLURM_CONF = """
ClusterName=test
SlurmctldHost=host1
SlurmUser=root
AuthInfo=socket={0}/munge
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/%n.pid
TmpFS={0}/tmp-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MailProg=/bin/true
ReturnToService=2
KillWait=20
NodeName=host[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def told(printed):
    """By rank, from the output of `SUM`."""
    found = re.search(r"told (.*)", printed)
    assert found, printed
    return json.loads(found[1])


@contextlib.contextmanager
def real_slurm(folder):
    """Runs its daemons on host1 and host2. Gives the variables that its commands need."""
    variables = {**NAME, "SLURM_CONF": str(folder / "slurm.conf")}
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # It only skips the detection.
    for name in "state", "spool-host1", "spool-host2", "tmp-host1", "tmp-host2":
        (folder / name).mkdir()
    succeed("/usr/sbin/mungekey", "--create", "--keyfile", folder / "key")
    files = " ".join(f"--{kind}-file {folder}/{kind}" for kind in ("key", "pid", "seed"))
    with contextlib.ExitStack() as daemons, (folder / "log").open("w") as log:

        def start(host, line):
            command = TESTHOSTS, host, f"exec /usr/sbin/{line}"
            options = {"env": os.environ | variables, "stdout": log, "stderr": log}
            daemons.callback(daemons.enter_context(subprocess.Popen(command, **options)).terminate)

        def idle_nodes():
            return run(TESTHOSTS, "host1", "sinfo -h -t idle -o %D", **variables).stdout.strip()

        start("host1", f"munged --foreground --socket {folder}/munge {files}")
        eventually((folder / "munge").exists)
        start("host1", "slurmctld -Dc")
        for host in "host1", "host2":
            start(host, f"slurmd -D -N {host}")
        eventually(lambda: idle_nodes() == "2")
        try:
            yield variables
        finally:
            run(TESTHOSTS, "host1", "scancel --user=root --signal=KILL --full", **variables)


def needs_micromamba():
    if shutil.which("micromamba") is None:
        pytest.skip("conda-forge's packages need micromamba")


def wheel_for(python_version):
    needs_micromamba()
    succeed("make", "-C", ROOT, "wheel", f"WHEEL_PYTHONS={python_version}", timeout=INSTALL_SECONDS)
    [wheel] = ROOT.glob(f"dist/ringfuse-*-cp{python_version.replace('.', '')}-manylinux*.whl")
    return wheel


def variables_for_mpi(name):
    """Installs one of `OTHER_MPIS`, and gives the variables that make it the user's."""
    needs_micromamba()
    succeed(ROOT / "tools/bench-peers", ROOT / "build/peers", name, timeout=INSTALL_SECONDS)
    prefix = ROOT / "build/peers" / name
    own = {"I_MPI_ROOT": str(prefix), "FI_PROVIDER": "tcp"} if name == "intel" else {}
    # Or UCX would share memory between the test hosts.
    return {"UCX_TLS": "tcp,self", "PATH": f"{prefix}/bin:{os.environ['PATH']}", **own}
