"""The commands that start a job's agents: mpirun, or ssh and plain processes."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from .._base.modules import MPI_MODULE
from .._base.port_guard import PEERS_VARIABLE
from . import agent
from .hosts import Host
from .mpi_daemons import MpirunGuard
from .plan import NOT_FORWARDED, Plan

# By its path and isolated, the agent starts quickly, whatever is in the user's directory.
_AGENT = (sys.executable, "-Iu", os.path.join(os.path.dirname(agent.__file__), "__main__.py"))
# Without these Python, or Open MPI's daemon, may not start on another host.
_TO_START = ("PATH", "LD_LIBRARY_PATH")
# Open MPI splits its settings at spaces, and gives them to a remote shell within double quotes.
_UNSAFE_FOR_MPI = re.compile(r'[\s"$`\\]')
# A daemon's command reaches that shell with no quotes at all.
_UNSAFE_FOR_A_DAEMON = re.compile(r"[^\w/.,:=@%~+-]")
_DAEMONS = {"OMPI_MCA_orte_launch_agent": "orted", "PRTE_MCA_prte_launch_agent": "prted"}
_FOR_SRUN = re.compile(
    rf"HOME|USER|LOGNAME|SHELL|TMPDIR|LANG|LC_.*|(HWLOC|OPAL|SRUN)_.*|{PEERS_VARIABLE}"
)
_PRIVATE = re.compile(r"BASH_FUNC_.*|SLURM_JWT|.*SECRET.*")


class SpawnCommand(NamedTuple):
    command: Sequence[str]
    environment: dict[str, str]
    ending_signal: int
    reads_stdin: bool = False  # The launcher's, for rank 0.
    guard: MpirunGuard | None = None  # Only mpirun has one.

    def as_line(self) -> bytes:
        return os.fsencode(shlex.join(self.command) + "\n")


def in_slurm() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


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
    """Whether to use MPI, given "mpi", "gloo" or None."""
    request = (controller or os.environ.get("HOROVOD_CONTROLLER", "")).strip().lower()
    if request not in ("", "mpi", "gloo"):
        raise ValueError(f"HOROVOD_CONTROLLER is {request!r}, but it must be mpi or gloo")
    if is_elastic and request == "mpi":
        raise ValueError("an elastic job cannot use MPI, which cannot outlive a rank; use --gloo")
    possible = (
        not is_elastic and request != "gloo" and MPI_MODULE.exists() and find_open_mpi() is not None
    )
    if request == "mpi" and not possible:
        lack = (
            "Open MPI's mpirun is not on the PATH" if MPI_MODULE.exists() else "this build has none"
        )
        raise ValueError(f"MPI was asked for, but {lack}; see `ringfuse doctor`, or use --gloo")
    return possible


def spawner_name(host: Host) -> str:
    return f"the agent on {host.name}" if host.is_local else f"ssh to {host.name}"


def agent_command(plan: Plan, host: Host, contact: str) -> SpawnCommand:
    if host.is_local:
        return SpawnCommand([*_AGENT, contact], plan.local_environment(), signal.SIGTERM)
    ssh = ["ssh", *_ssh_options(plan), host.name, shlex.join([*_AGENT, contact])]
    return SpawnCommand(ssh, plan.local_environment(), signal.SIGKILL)


def new_slot_socket() -> str:
    return f"ringfuse-slots-{os.urandom(8).hex()}"


def _ssh_options(plan: Plan) -> list[str]:
    options = ["-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=accept-new"]
    if plan.ssh_port is not None:
        options += ["-p", str(plan.ssh_port)]
    if plan.ssh_identity_file is not None:
        options += ["-i", plan.ssh_identity_file]
    return options


def mpirun_command(plan: Plan, slot_socket: str, contact: str) -> SpawnCommand:
    """mpirun and srun encrypt nothing, so they are given nothing that is the user's."""
    for text in (plan.ssh_identity_file or "", *plan.interfaces):
        if unsafe := _UNSAFE_FOR_MPI.search(text):
            raise ValueError(f"Open MPI cannot pass on {text!r}, which contains {unsafe[0]!r}")
    # As variables, these suit Open MPI 4 and 5 alike, and give way to the user's own.
    ssh = " ".join(_ssh_options(plan))
    defaults = {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "^openib",
        "OMPI_MCA_plm_rsh_args": ssh,
        "PRTE_MCA_plm_ssh_args": ssh,
        # Only this host then needs ssh, and no ssh stays whose end would end the job.
        **dict.fromkeys(("OMPI_MCA_plm_rsh_no_tree_spawn", "PRTE_MCA_plm_ssh_no_tree_spawn"), "1"),
        "HWLOC_COMPONENTS": "-gl",  # Or mpirun takes a TensorBoard for a display, and waits for it.
    }
    remote = [host.name for host in plan.hosts if not host.is_local]
    environment = _mpirun_environment(plan, is_by_srun=bool(remote) and in_slurm())
    guard = MpirunGuard(environment, remote)
    if remote:
        environment |= _daemon_settings(guard, environment, len(remote))
    if plan.interfaces:
        for name in ("OMPI_MCA_btl_tcp", "OMPI_MCA_oob_tcp", "PRTE_MCA_prte"):
            defaults[f"{name}_if_include"] = ",".join(plan.interfaces)
    given = {argument.lstrip("-").partition("=")[0] for argument in plan.mpi_arguments}
    mapping, slots = "slot", [f"{host.name}:{len(host.ranks)}" for host in plan.hosts]
    # By slot, Open MPI 4 fills its own host first, wherever that stands in the list.
    if "map-by" not in given and any(host.is_local for host in plan.hosts[1:]):
        mapping, slots = "seq", [host.name for host in plan.hosts for _ in host.ranks]
    hosts = ",".join(slots)
    options = ["--allow-run-as-root", "-np", str(plan.size), "-H", hosts]
    for option, value in (("bind-to", "none"), ("map-by", mapping)):
        if option not in given:
            options += [f"--{option}", value]
    arguments, exported = plan.split_mpi_arguments()
    for name in _TO_START:
        options += ["-x", f"{name}={exported[name]}"] if name in exported else []
    mpirun = [shutil.which("mpirun") or "mpirun", *options, *arguments]
    command = [*mpirun, *_AGENT, contact, slot_socket]
    environment = {**defaults, **environment, **guard.variables}
    return SpawnCommand(command, environment, signal.SIGINT, plan.gives_stdin, guard)


def _daemon_settings(guard: MpirunGuard, given: dict[str, str], daemons: int) -> dict[str, str]:
    words = [*_AGENT, "daemon", guard.daemon_peers]
    for word in words:
        if unsafe := _UNSAFE_FOR_A_DAEMON.search(word):
            raise ValueError(
                f"Open MPI cannot pass on {word!r}, which contains {unsafe[0]!r}. Between hosts, "
                "use --gloo, or HOROVOD_CONTROLLER=gloo"
            )
    return {
        **{name: " ".join([*words, given.get(name, it)]) for name, it in _DAEMONS.items()},
        # Every daemon is then mpirun's child in the routing tree, and none calls another.
        **dict.fromkeys(("OMPI_MCA_routed_radix", "PRTE_MCA_rml_base_radix"), str(daemons + 1)),
    }


def _mpirun_environment(plan: Plan, is_by_srun: bool) -> dict[str, str]:
    environment = plan.local_environment()
    if not is_by_srun:
        return environment
    # srun sends the whole of its environment to the nodes.
    return {
        name: value
        for name, value in environment.items()
        if (name in _TO_START or _FOR_SRUN.fullmatch(name) or NOT_FORWARDED.fullmatch(name))
        and not _PRIVATE.fullmatch(name)
    }
