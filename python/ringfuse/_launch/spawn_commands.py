"""The commands that start a job's agents without MPI: ssh, srun, or a plain process."""

from __future__ import annotations

import os
import shlex
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple

from . import agent, cleartext, slurm
from .hosts import Host
from .mpi_daemons import MpirunGuard
from .plan import Plan

# By its path and isolated, the agent starts quickly, whatever is in the user's directory.
AGENT = (sys.executable, "-Iu", os.path.join(os.path.dirname(agent.__file__), "__main__.py"))
_SSH_DEFAULTS = "-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=accept-new"


class SpawnCommand(NamedTuple):
    command: Sequence[str]
    environment: dict[str, str]
    ending_signal: int
    reads_stdin: bool = False  # The launcher's, for rank 0.
    guard: MpirunGuard | None = None  # Only mpirun has one.
    hostfile: object = None  # A temporary file that the command reads.

    def as_line(self) -> bytes:
        return os.fsencode(shlex.join(self.command) + "\n")


def spawner_name(host: Host) -> str:
    if host.is_local:
        return f"the agent on {host.name}"
    return f"srun on {host.name}" if slurm.is_node(host.name) else f"ssh to {host.name}"


def agent_command(plan: Plan, host: Host, contact: str) -> SpawnCommand:
    command, environment = [*AGENT, contact], plan.local_environment()
    if host.is_local:
        return SpawnCommand(command, environment, signal.SIGTERM)
    if slurm.is_node(host.name):  # Many sites forbid ssh to their nodes.
        environment = cleartext.only(cleartext.FOR_SRUN, environment)
        return SpawnCommand([*slurm.srun_on(host.name), *command], environment, signal.SIGTERM)
    ssh = ["ssh", *ssh_options(plan), host.name, shlex.join(command)]
    return SpawnCommand(ssh, environment, signal.SIGKILL)


def ssh_options(plan: Plan, inherited: Sequence[str] = ()) -> list[str]:
    """ssh takes an option's first value, so flags win over `inherited`, and those over defaults."""
    flags = [] if plan.ssh_port is None else ["-p", str(plan.ssh_port)]
    if plan.ssh_identity_file is not None:
        flags += ["-i", plan.ssh_identity_file]
    return [*flags, *inherited, *_SSH_DEFAULTS]


def is_by_srun(plan: Plan) -> bool:
    """Whether mpirun can start its daemons that way."""
    hosts = plan.hosts
    return any(not host.is_local for host in hosts) and all(slurm.is_node(h.name) for h in hosts)
