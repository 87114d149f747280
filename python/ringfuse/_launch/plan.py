"""What to launch, however it was asked for."""

from __future__ import annotations

import fnmatch
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .elasticity import Elasticity
from .grace import SECONDS_TO_END
from .hosts import Host, parse_hosts, place_ranks, read_hostfile, whole_hosts

# These describe the launcher's own host or shell, and would mislead a rank elsewhere.
_OF_THIS_HOST = re.compile(
    r"BASH_FUNC_.*|OLDPWD|HOST|HOSTNAME|HOROVOD_SECRET_KEY|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    r"|NVIDIA_DRIVER_CAPABILITIES|K_MPI_JOB_ROLE|(MY_)?(POD|NODE)_(NAME|IP)|SLURMD_.*"
    r"|XDG_(RUNTIME_DIR|SESSION_.*)|DBUS_SESSION_BUS_ADDRESS|SSH_.*"
)
# A rank has these from whatever started its agent or its slot.
_OF_SPAWNERS = re.compile(r"(OMPI|PMIX?|PRTE|HYDRA|I_MPI_HYDRA|SLURM)_.*|MPI_LOCAL.*")
# What an enclosing job left in the environment.
_OF_ANOTHER_JOB = re.compile(
    r"RINGFUSE_AGENT.*|TORCHELASTIC_.*|HOROVOD_(LOCAL_|CROSS_)?(RANK|SIZE)|HOROVOD_ELASTIC"
    r"|OMPI_COMM_WORLD_.*|MPI_LOCAL.*|PMI_(RANK|SIZE|FD)"
)

# Tells a rank that its peers are to be found through the agent.
RENDEZVOUS = {"RINGFUSE_AGENT_RENDEZVOUS": "1"}


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    hosts: Sequence[Host]
    use_mpi: bool
    variables: Mapping[str, str] = field(default_factory=dict)
    interfaces: Sequence[str] = ()
    mpi_arguments: Sequence[str] = ()
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    start_timeout: float | None = None
    grace_seconds: float = SECONDS_TO_END
    output_directory: str | None = None
    timestamps: bool = False
    verbose: bool = False
    sidecar: Sequence[str] = ()  # A command that runs once on each host, beside the ranks.
    service: str = ""  # The module that serves a training job in each agent.
    call: bytes | None = None  # For `call.py`, if that is the command.
    elastic: Elasticity | None = None  # Then `hosts` has every slot that was given, if any.

    @property
    def size(self) -> int:
        return self.hosts[-1].ranks.stop if self.elastic is None else self.elastic.first_size

    @property
    def gives_stdin(self) -> bool:
        """A function's caller keeps its standard input, and a training job has none."""
        return self.call is None and not self.service

    def seconds_to_start(self) -> float:
        given = self.start_timeout or os.environ.get("HOROVOD_START_TIMEOUT", "").strip() or 30
        if not re.fullmatch(r"\d{1,6}(\.\d*)?", str(given)) or not float(given):
            raise ValueError(f"the start timeout must be from 1 to 999999 seconds, not {given!r}")
        return float(given)

    def local_environment(self) -> dict[str, str]:
        """For the processes that the launcher itself starts."""
        variables = dict(self.variables)
        if self.interfaces:
            names = ",".join(self.interfaces)
            variables.update(HOROVOD_GLOO_IFACE=names, NCCL_SOCKET_IFNAME=names)
            variables["FI_TCP_IFACE"] = self.interfaces[0]
        # A flag must also win over the variable's other spelling.
        outranked = {name.replace("HOROVOD_", "RINGFUSE_") for name in variables}
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in outranked and not _OF_ANOTHER_JOB.fullmatch(name)
        }
        return {"PYTHONUNBUFFERED": "1", "RINGFUSE_ALIASES_FIRST": "1", **inherited, **variables}

    def split_mpi_arguments(self) -> tuple[list[str], dict[str, str]]:
        """Those that are not `-x`, and the variables that `-x` names, which the channel carries."""
        own, exported, environment = [], {}, self.local_environment()
        words = iter(self.mpi_arguments if self.use_mpi else ())
        for word in words:
            if word not in ("-x", "--x"):
                own.append(word)
                continue
            pattern, is_given, value = next(words, "").partition("=")
            if is_given:
                exported[pattern] = value
            else:
                exported |= {
                    name: environment[name] for name in fnmatch.filter(environment, pattern)
                }
        return own, exported

    def setup(self, is_local: bool = False) -> dict[str, Any]:
        """What every agent is told first."""
        forwarded = {
            name: value
            for name, value in self.local_environment().items()
            if not _OF_SPAWNERS.fullmatch(name) and (is_local or not _OF_THIS_HOST.fullmatch(name))
        }
        forwarded |= self.split_mpi_arguments()[1]
        return {
            "environment": {os.fsencode(k): os.fsencode(v) for k, v in forwarded.items()},
            "directory": os.getcwdb(),
            "grace_seconds": self.grace_seconds,
            "sidecar": list(self.sidecar),
            "service": self.service,
            "path": sys.path if self.service else [],
        }

    def spec(self, rank: int, variables: Mapping[str, str], local_size: int) -> dict[str, Any]:
        """How an agent is to start the command."""
        return {
            "command": [os.fsencode(argument) for argument in self.command],
            "variables": dict(variables) if self.use_mpi else {**variables, **RENDEZVOUS},
            "local_size": local_size,
            "takes_slot": self.use_mpi,
            "has_stdin": rank == 0,
            "call": self.call,
        }

    def variables_of(self, rank: int) -> dict[str, str]:
        """Where a rank stands, which MPI would otherwise tell it."""
        host = next(host for host in self.hosts if rank in host.ranks)
        local_rank = rank - host.ranks.start
        across = [other for other in self.hosts if len(other.ranks) > local_rank]
        values = {
            "HOSTNAME": host.name,
            "RANK": rank,
            "SIZE": self.size,
            "LOCAL_RANK": local_rank,
            "LOCAL_SIZE": len(host.ranks),
            "CROSS_RANK": across.index(host),
            "CROSS_SIZE": len(across),
        }
        return {f"HOROVOD_{name}": str(value) for name, value in values.items()}


def choose_hosts(
    size: int,
    hosts: str | None,
    hostfile: str | None,
    elastic: Elasticity | None = None,
    default: Sequence[tuple[str, int]] = (),
) -> list[Host]:
    """With no `default` for the slots, the default is this host."""
    if hosts is not None and hostfile is not None:
        raise ValueError("give either hosts or a hostfile, not both")
    if elastic is not None and elastic.discovery_script is not None:
        if hosts is not None or hostfile is not None:
            raise ValueError("give either hosts or a host discovery script, not both")
        return []
    if hostfile is not None:
        slots = read_hostfile(hostfile)
    else:
        slots = list(default or [("localhost", size)]) if hosts is None else parse_hosts(hosts)
    placed = place_ranks(slots, size)
    return placed if elastic is None else whole_hosts(slots)


def split_interfaces(lists: Sequence[str]) -> list[str]:
    return [name for names in lists for name in names.replace(",", " ").split()]
