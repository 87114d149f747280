"""Makes the command of whichever mpirun is on the PATH.

mpirun and srun encrypt nothing, so they are given nothing that is the user's.
"""

from __future__ import annotations

import os
import re
import signal
import tempfile

from .. import cleartext, slurm
from ..mpi_daemons import MpirunGuard
from ..plan import Plan
from ..spawn_commands import AGENT, SpawnCommand, ssh_options
from . import hydra, open_mpi
from .finding import OPEN_MPI, find_mpirun

# MPI splits its settings at spaces, and gives them to a remote shell within double quotes.
_UNSAFE_FOR_MPI = re.compile(r'[\s"$`\\]')
_SSH_ARGUMENTS = (
    *("OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args"),
    *("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"),
)


def new_slot_socket() -> str:
    return f"ringfuse-slots-{os.urandom(8).hex()}"


def mpirun_command(plan: Plan, slot_socket: str, contact: str) -> SpawnCommand:
    mpirun = find_mpirun()
    assert mpirun is not None
    for text in (plan.ssh_identity_file or "", *plan.interfaces):
        if unsafe := _UNSAFE_FOR_MPI.search(text):
            raise ValueError(
                f"{mpirun.maker} cannot pass on {text!r}, which contains {unsafe[0]!r}"
            )
    remote = [host.name for host in plan.hosts if not host.is_local]
    environment = plan.local_environment()
    if remote and (slurm.in_slurm() or mpirun.maker != OPEN_MPI):
        environment = cleartext.only(cleartext.FOR_MPIRUN, environment)
    if remote and slurm.in_slurm():
        environment["SLURM_OVERLAP"] = "1"  # A training job's agents have steps there already.
    # Open MPI 5 reads the older name only if its own is unset.
    environment.setdefault(_SSH_ARGUMENTS[1], environment.get(_SSH_ARGUMENTS[0], ""))
    for name in _SSH_ARGUMENTS:
        environment[name] = " ".join(ssh_options(plan, environment.get(name, "").split()))
    # Or mpirun takes a TensorBoard for a display, and waits for it.
    environment.setdefault("HWLOC_COMPONENTS", "-gl")
    guard, hostfile = MpirunGuard(environment, remote), None
    if mpirun.maker == OPEN_MPI:
        environment = open_mpi.variables(plan, environment, guard, remote)
        options = open_mpi.options_for(plan)
    else:
        environment = hydra.variables(plan, environment)
        hostfile = tempfile.NamedTemporaryFile("w")  # noqa: SIM115 - it goes with the command
        options = hydra.options_for(plan, remote, hostfile)
    command = [mpirun.path, *options, *plan.split_mpi_arguments()[0], *AGENT, contact, slot_socket]
    return SpawnCommand(
        command, environment | guard.variables, signal.SIGINT, plan.gives_stdin, guard, hostfile
    )
