"""The variables and options of Hydra, the mpirun of MPICH and Intel MPI."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from typing import IO

from ..addresses import address_towards
from ..plan import Plan
from ..spawn_commands import is_by_srun


def variables(plan: Plan, given: Mapping[str, str]) -> dict[str, str]:
    defaults = {"I_MPI_PIN": "0", "I_MPI_HYDRA_BRANCH_COUNT": "0"}  # No binding, and no tree.
    if not is_by_srun(plan):
        defaults |= dict.fromkeys(("HYDRA_LAUNCHER", "I_MPI_HYDRA_BOOTSTRAP"), "ssh")
    # Or Slurm's tasks, or an operator's list, would place the ranks.
    own = {name: value for name, value in given.items() if not name.endswith("HYDRA_HOST_FILE")}
    return {**defaults, **own, "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0"}


def options_for(plan: Plan, remote: list[str], hostfile: IO[str]) -> list[str]:
    """Intel's takes each host's number of ranks only from a file."""
    # Its daemons call back at this address, and it takes no other name for this host's.
    own = (address_towards(remote[0]) or socket.gethostname()) if remote else "127.0.0.1"
    by_srun = is_by_srun(plan)
    for host in plan.hosts:
        name = own if host.is_local and not by_srun else host.name
        print(f"{name}:{len(host.ranks)}", file=hostfile, flush=True)
    return ["-localhost", own, "-genvnone", "-machinefile", hostfile.name, "-np", str(plan.size)]
