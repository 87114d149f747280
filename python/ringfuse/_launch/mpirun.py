"""Finds an MPI's launcher, and makes its command: Open MPI's, or the Hydra of MPICH and Intel MPI.

mpirun and srun encrypt nothing, so they are given nothing that is the user's.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import IO, NamedTuple

from .._base.modules import MPI_MODULES
from . import cleartext, slurm
from .addresses import address_towards
from .mpi_daemons import MpirunGuard
from .plan import Plan
from .spawn_commands import AGENT, SpawnCommand, ssh_options

OPEN_MPI = "Open MPI"
_MAKERS = {"Open MPI": OPEN_MPI, "OpenRTE": OPEN_MPI, "Intel(R) MPI": "Intel MPI", "HYDRA": "MPICH"}
# Without these Python, or MPI's daemon, may not start on another host.
_TO_START = ("PATH", "LD_LIBRARY_PATH")
# MPI splits its settings at spaces, and gives them to a remote shell within double quotes.
_UNSAFE_FOR_MPI = re.compile(r'[\s"$`\\]')
# A daemon's command reaches that shell with no quotes at all.
_UNSAFE_FOR_A_DAEMON = re.compile(r"[^\w/.,:=@%~+-]")
_DAEMONS = {"OMPI_MCA_orte_launch_agent": "orted", "PRTE_MCA_prte_launch_agent": "prted"}
_SSH_ARGUMENTS = (
    *("OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args"),
    *("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"),
)


class Mpirun(NamedTuple):
    path: str
    maker: str  # Empty for one that Ringfuse cannot drive.
    version: str


def find_mpirun() -> Mpirun | None:
    path = shutil.which("mpirun")
    return None if path is None else _identify(path)


@functools.cache
def _identify(path: str) -> Mpirun:
    answer = _output_of(path, "--version")
    maker = next((maker for word, maker in _MAKERS.items() if word in answer), "")
    version = re.search(r"\d+(\.\d+)+", answer)
    return Mpirun(path, maker, version[0] if version else "")


def _output_of(*command: str) -> str:
    options = {"capture_output": True, "stdin": subprocess.DEVNULL, "errors": "replace"}
    return str(subprocess.run(command, **options).stdout)  # type: ignore[call-overload]


def has_open_mpi() -> bool:
    return (mpirun := find_mpirun()) is not None and mpirun.maker == OPEN_MPI


def choose_mpi(controller: str | None, is_elastic: bool = False) -> bool:
    """Whether to use MPI, given "mpi", "gloo" or None."""
    request = (controller or os.environ.get("HOROVOD_CONTROLLER", "")).strip().lower()
    if request not in ("", "mpi", "gloo"):
        raise ValueError(f"HOROVOD_CONTROLLER is {request!r}, but it must be mpi or gloo")
    if is_elastic and request == "mpi":
        raise ValueError("an elastic job cannot use MPI, which cannot outlive a rank; use --gloo")
    if is_elastic or request == "gloo":
        return False
    mpirun = find_mpirun()
    if not all(module.exists() for module in MPI_MODULES):
        lack = "this build has none"
    elif mpirun is None:
        lack = "no mpirun is on the PATH"
    elif not mpirun.maker:
        lack = f"{mpirun.path} is none of Open MPI's, MPICH's and Intel MPI's"
    else:
        return True
    if request == "mpi":
        raise ValueError(f"MPI was asked for, but {lack}; see `ringfuse doctor`, or use --gloo")
    if mpirun is not None:
        sys.stderr.write(f"ringfuse: using TCP and not MPI, as --gloo would, since {lack}\n")
    return False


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
        environment = _for_open_mpi(plan, environment, guard, remote)
        options = _open_mpi_options(plan)
    else:
        environment = _for_hydra(plan, environment)
        hostfile = tempfile.NamedTemporaryFile("w")  # noqa: SIM115 - it goes with the command
        options = _hydra_options(plan, remote, hostfile)
    command = [mpirun.path, *options, *plan.split_mpi_arguments()[0], *AGENT, contact, slot_socket]
    return SpawnCommand(
        command, environment | guard.variables, signal.SIGINT, plan.gives_stdin, guard, hostfile
    )


def _for_open_mpi(
    plan: Plan, given: Mapping[str, str], guard: MpirunGuard, remote: list[str]
) -> dict[str, str]:
    """As variables, these suit Open MPI 4 and 5 alike."""
    # Only this host then needs ssh, and no ssh stays whose end would end the job.
    flat = dict.fromkeys(("OMPI_MCA_plm_rsh_no_tree_spawn", "PRTE_MCA_plm_ssh_no_tree_spawn"), "1")
    environment = {**flat, **given}
    if remote:
        environment |= _daemon_settings(guard, given, len(remote))
    if slurm.in_slurm() and not _is_by_srun(plan):
        names = (f"{prefix}_MCA_{part}" for prefix in ("OMPI", "PRTE") for part in ("ras", "plm"))
        environment = dict.fromkeys(names, "^slurm") | environment
    for name in (
        ("OMPI_MCA_btl_tcp", "OMPI_MCA_oob_tcp", "PRTE_MCA_prte") if plan.interfaces else ()
    ):
        environment[f"{name}_if_include"] = ",".join(plan.interfaces)
        environment.pop(f"{name}_if_exclude", None)  # Open MPI refuses to have both.
    return environment


def _open_mpi_options(plan: Plan) -> list[str]:
    given = {argument.lstrip("-").partition("=")[0] for argument in plan.mpi_arguments}
    mapping, slots = "slot", [f"{host.name}:{len(host.ranks)}" for host in plan.hosts]
    # By slot, Open MPI 4 fills its own host first, wherever that stands in the list.
    if "map-by" not in given and any(host.is_local for host in plan.hosts[1:]):
        mapping, slots = "seq", [host.name for host in plan.hosts for _ in host.ranks]
    options = ["--allow-run-as-root", "-np", str(plan.size), "-H", ",".join(slots)]
    for option, value in (("bind-to", "none"), ("map-by", mapping)):
        if option not in given:
            options += [f"--{option}", value]
    if slurm.in_slurm() and "oversubscribe" not in given:  # It counts a node's tasks as its slots.
        options.append("--oversubscribe")
    exported = plan.split_mpi_arguments()[1]
    for name in _TO_START:
        options += ["-x", f"{name}={exported[name]}"] if name in exported else []
    return options


def _daemon_settings(guard: MpirunGuard, given: Mapping[str, str], daemons: int) -> dict[str, str]:
    words = [*AGENT, "daemon", guard.daemon_peers]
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


def _for_hydra(plan: Plan, given: Mapping[str, str]) -> dict[str, str]:
    defaults = {"I_MPI_PIN": "0", "I_MPI_HYDRA_BRANCH_COUNT": "0"}  # No binding, and no tree.
    if not _is_by_srun(plan):
        defaults |= dict.fromkeys(("HYDRA_LAUNCHER", "I_MPI_HYDRA_BOOTSTRAP"), "ssh")
    # Or Slurm's tasks, or an operator's list, would place the ranks.
    own = {name: value for name, value in given.items() if not name.endswith("HYDRA_HOST_FILE")}
    return {**defaults, **own, "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0"}


def _hydra_options(plan: Plan, remote: list[str], hostfile: IO[str]) -> list[str]:
    """Intel's takes each host's number of ranks only from a file."""
    # Its daemons call back at this address, and it takes no other name for this host's.
    own = (address_towards(remote[0]) or socket.gethostname()) if remote else "127.0.0.1"
    is_by_srun = _is_by_srun(plan)
    for host in plan.hosts:
        name = own if host.is_local and not is_by_srun else host.name
        print(f"{name}:{len(host.ranks)}", file=hostfile, flush=True)
    return ["-localhost", own, "-genvnone", "-machinefile", hostfile.name, "-np", str(plan.size)]


def _is_by_srun(plan: Plan) -> bool:
    hosts = plan.hosts
    return any(not host.is_local for host in hosts) and all(slurm.is_node(h.name) for h in hosts)


def open_mpi_has_interfaces(plan: Plan) -> bool:
    """Whether the user or the site has told it which to use, or which not to."""
    mpirun = find_mpirun()
    if mpirun is None or any("btl_tcp_if_" in argument for argument in plan.mpi_arguments):
        return True
    info = shutil.which("ompi_info", path=os.path.dirname(mpirun.path))
    facts = _output_of(info, "--parsable", "--param", "btl", "tcp") if info else ""
    sources = re.findall(r":btl_tcp_if_(?:in|ex)clude:source:(\w+)", facts)
    return any(source != "default" for source in sources)
