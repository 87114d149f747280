"""The commands that start a job's agents: mpirun, or ssh and plain processes."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from .._modules import MPI_MODULE
from . import agent
from .plan import Plan


class Starter(NamedTuple):
    name: str
    command: Sequence[str]
    environment: dict[str, str]
    reads_stdin: bool = False  # The launcher's, for rank 0.
    secret_line: bytes = b""


def find_open_mpi() -> tuple[str, str] | None:
    """The path and version of the `mpirun` on the PATH, if it is Open MPI's."""
    path = shutil.which("mpirun")
    if path is None:
        return None
    answer = subprocess.run(
        [path, "--version"], capture_output=True, stdin=subprocess.DEVNULL, errors="replace"
    )
    line = answer.stdout.partition("\n")[0]
    return (path, line.split()[-1]) if "Open MPI" in line or "OpenRTE" in line else None


def choose_mpi(controller: str | None, is_elastic: bool = False) -> bool:
    """Whether to use MPI, given "mpi", "gloo" or no wish."""
    wish = (controller or os.environ.get("HOROVOD_CONTROLLER", "")).strip().lower()
    if wish not in ("", "mpi", "gloo"):
        raise ValueError(f"HOROVOD_CONTROLLER is {wish!r}, but it must be mpi or gloo")
    if is_elastic and wish == "mpi":
        raise ValueError("an elastic job cannot use MPI, which cannot outlive a rank; use --gloo")
    possible = (
        not is_elastic and wish != "gloo" and MPI_MODULE.exists() and find_open_mpi() is not None
    )
    if wish == "mpi" and not possible:
        lack = (
            "Open MPI's mpirun is not on the PATH" if MPI_MODULE.exists() else "this build has none"
        )
        raise ValueError(f"MPI was asked for, but {lack}; see `ringfuse doctor`, or use --gloo")
    return possible


def starters_for(plan: Plan, addresses: Sequence[str], port: int, secret: str) -> list[Starter]:
    # By its path and isolated, the agent starts quickly, whatever is in the user's directory.
    command = [sys.executable, "-I", agent.__file__, ",".join(addresses), str(port)]
    environment = {**plan.local_environment(), "RINGFUSE_SECRET": secret}
    if plan.use_mpi:
        return [_mpirun(plan, [*command, agent.UNDER_MPI], environment)]
    starters = []
    for host in plan.hosts:
        own = [*command, str(host.ranks.start)]
        if host.is_local:
            starters.append(Starter(f"the agent on {host.name}", own, environment, 0 in host.ranks))
        else:
            # On a command line, every user of the host could read the secret.
            remote = shlex.join([*own, agent.SECRET_ON_STDIN])
            ssh = ["ssh", *_ssh_options(plan), host.name, remote]
            line = f"{secret}\n".encode()
            starters.append(Starter(f"ssh to {host.name}", ssh, environment, secret_line=line))
    return starters


def _ssh_options(plan: Plan) -> list[str]:
    options = ["-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=accept-new"]
    if plan.ssh_port is not None:
        options += ["-p", str(plan.ssh_port)]
    if plan.ssh_identity_file is not None:
        options += ["-i", plan.ssh_identity_file]
    return options


def _mpirun(plan: Plan, command: Sequence[str], environment: dict[str, str]) -> Starter:
    # Open MPI splits these at spaces, and gives them to a remote shell within double quotes.
    for text in (plan.ssh_identity_file or "", *plan.interfaces):
        if unsafe := re.search(r'[\s"$`\\]', text):
            raise ValueError(f"Open MPI cannot pass on {text!r}, which contains {unsafe[0]!r}")
    # As variables, these suit Open MPI 4 and 5 alike, and give way to the user's own.
    ssh = " ".join(_ssh_options(plan))
    defaults = {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "^openib",
        "OMPI_MCA_plm_rsh_args": ssh,
        "PRTE_MCA_plm_ssh_args": ssh,
        "HWLOC_COMPONENTS": "-gl",  # Or mpirun takes a TensorBoard for a display, and waits for it.
    }
    if plan.interfaces:
        for name in ("OMPI_MCA_btl_tcp", "OMPI_MCA_oob_tcp", "PRTE_MCA_prte"):
            defaults[f"{name}_if_include"] = ",".join(plan.interfaces)
    given = {argument.lstrip("-").partition("=")[0] for argument in plan.mpi_arguments}
    mapping, slots = "slot", [f"{host.name}:{len(host.ranks)}" for host in plan.hosts]
    # By slot, Open MPI 4 fills its own host first, wherever that stands in the list.
    if "map-by" not in given and any(host.is_local for host in plan.hosts[1:]):
        mapping, slots = "seq", [host.name for host in plan.hosts for _ in host.ranks]
    hosts = ",".join(slots)
    options = ["--allow-run-as-root", "-np", str(plan.size), "-H", hosts, "-x", "RINGFUSE_SECRET"]
    for option, value in (("bind-to", "none"), ("map-by", mapping)):
        if option not in given:
            options += [f"--{option}", value]
    mpirun = [shutil.which("mpirun") or "mpirun", *options, *plan.mpi_arguments, *command]
    return Starter("mpirun", mpirun, {**defaults, **environment}, reads_stdin=True)
