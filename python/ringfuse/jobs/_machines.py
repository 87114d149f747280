"""Which machines a job's hosts are, and what a machine has."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess

from .._job_store.errors import BadRequest
from .._launch.hosts import place_ranks, read_hostfile
from .._launch.spawn_commands import in_slurm


def choose_machines(count: int, hostfile: str | os.PathLike[str] | None) -> list[str]:
    """One for each host, or none if they are logical hosts on this machine."""
    if hostfile is not None:
        source = os.fspath(hostfile)
        names = [name for name, slots in read_hostfile(source, bare_names=True) if slots]
    elif in_slurm():
        source = "the Slurm allocation"
        names = _output_of(
            "scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]
        ).split()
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


def _output_of(*command: str) -> str:
    ended = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if ended.returncode:
        raise OSError(f"{command[0]} failed: {ended.stderr.strip() or ended.stdout.strip()}")
    return ended.stdout


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name and not name.startswith("-")]
    if shutil.which("nvidia-smi"):
        with contextlib.suppress(OSError):  # It is often installed where there is no GPU.
            return _output_of("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").split()
    return []
