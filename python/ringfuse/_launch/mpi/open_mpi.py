"""The variables and options of Open MPI's mpirun."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping

from .. import slurm
from ..mpi_daemons import MpirunGuard
from ..plan import Plan
from ..spawn_commands import AGENT, is_by_srun
from .finding import find_mpirun, output_of

# Without these Python, or MPI's daemon, may not start on another host.
_TO_START = ("PATH", "LD_LIBRARY_PATH")
# A daemon's command reaches that shell with no quotes at all.
_UNSAFE_FOR_A_DAEMON = re.compile(r"[^\w/.,:=@%~+-]")
_DAEMONS = {"OMPI_MCA_orte_launch_agent": "orted", "PRTE_MCA_prte_launch_agent": "prted"}


def variables(
    plan: Plan, given: Mapping[str, str], guard: MpirunGuard, remote: list[str]
) -> dict[str, str]:
    """As variables, these suit Open MPI 4 and 5 alike."""
    # Only this host then needs ssh, and no ssh stays whose end would end the job.
    flat = dict.fromkeys(("OMPI_MCA_plm_rsh_no_tree_spawn", "PRTE_MCA_plm_ssh_no_tree_spawn"), "1")
    environment = {**flat, **given}
    if remote:
        environment |= _daemon_settings(guard, given, len(remote))
    if slurm.in_slurm() and not is_by_srun(plan):
        names = (f"{prefix}_MCA_{part}" for prefix in ("OMPI", "PRTE") for part in ("ras", "plm"))
        environment = dict.fromkeys(names, "^slurm") | environment
    for name in (
        ("OMPI_MCA_btl_tcp", "OMPI_MCA_oob_tcp", "PRTE_MCA_prte") if plan.interfaces else ()
    ):
        environment[f"{name}_if_include"] = ",".join(plan.interfaces)
        environment.pop(f"{name}_if_exclude", None)  # Open MPI refuses to have both.
    return environment


def options_for(plan: Plan) -> list[str]:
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


def has_interfaces(plan: Plan) -> bool:
    """Whether the user or the site has told it which to use, or which not to."""
    mpirun = find_mpirun()
    if mpirun is None or any("btl_tcp_if_" in argument for argument in plan.mpi_arguments):
        return True
    info = shutil.which("ompi_info", path=os.path.dirname(mpirun.path))
    facts = output_of(info, "--parsable", "--param", "btl", "tcp") if info else ""
    sources = re.findall(r":btl_tcp_if_(?:in|ex)clude:source:(\w+)", facts)
    return any(source != "default" for source in sources)
