"""Which machines a job's hosts are, and what a machine has."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess

from .._job_store.errors import BadRequest
from .._launch import slurm
from .._launch.hosts import place_ranks, read_hostfile


def choose_machines(count: int, hostfile: str | os.PathLike[str] | None) -> list[str]:
    """One for each host, or none if they are logical hosts on this machine."""
    if hostfile is not None:
        source = os.fspath(hostfile)
        names = [name for name, slots in read_hostfile(source, bare_names=True) if slots]
    elif slurm.in_slurm():
        source, names = "the Slurm allocation", slurm.nodes()
    else:
        return []
    hosts = place_ranks([(name, 1) for name in names], len(names)) if names else []
    if hostfile is None and [host.is_local for host in hosts] == [True]:
        return []
    if count > len(hosts):
        raise BadRequest(
            f"ResourceConfig.InstanceCount is {count}, but {source} has {len(hosts)} host(s)"
        )
    return [host.name for host in hosts[:count]]


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name and not name.startswith("-")]
    if shutil.which("nvidia-smi"):
        command = "nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"
        # It is often installed where there is no GPU.
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            quiet = subprocess.DEVNULL
            return subprocess.check_output(command, stdin=quiet, stderr=quiet, text=True).split()
    return []
