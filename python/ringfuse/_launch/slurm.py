"""The Slurm allocation that the launcher runs in, and how `srun` starts an agent there."""

from __future__ import annotations

import functools
import heapq
import os
import re
import shutil
import subprocess
from collections.abc import Mapping

# Prefixes. In an agent's step they would tell each of its ranks that it is task 0 of 1.
OF_A_STEP = tuple(
    f"SLURM_{name}" for name in ("PROCID", "LOCALID", "GTIDS", "NTASKS", "NPROCS", "TASK", "STEP")
)
_TASKS = re.compile(r"(\d+)(?:\(x(\d+)\))?")


def in_slurm() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


def nodes() -> list[str]:
    return _expand(os.environ["SLURM_JOB_NODELIST"]) if in_slurm() else []


@functools.cache
def _expand(nodelist: str) -> list[str]:
    if not set(nodelist) & set("[,"):  # A container on one node may have no scontrol.
        return [nodelist]
    if shutil.which("scontrol") is None:
        raise OSError(
            f"scontrol is not on the PATH, and only it can list the nodes {nodelist}; "
            "add it, or name the hosts, as in -H localhost:N"
        )
    command = "scontrol", "show", "hostnames", nodelist
    ended = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if ended.returncode:
        raise OSError(f"scontrol failed: {ended.stderr.strip() or ended.stdout.strip()}")
    return ended.stdout.split()


def is_node(name: str) -> bool:
    """Whether srun can start a process there."""
    return "SLURM_JOB_ID" in os.environ and bool(shutil.which("srun")) and name in nodes()


def allocated_tasks() -> dict[str, int]:
    """By node. None within a step, as in `srun ringfuse run`, whose tasks have their places."""
    counts = os.environ.get("SLURM_TASKS_PER_NODE")
    if not counts or "SLURM_STEP_NUM_TASKS" in os.environ:
        return {}
    tasks = [int(count) for count, times in _TASKS.findall(counts) for _ in range(int(times or 1))]
    return dict(zip(nodes(), tasks))


def spread(size: int, tasks: Mapping[str, int]) -> list[tuple[str, int]]:
    """Slots for `size` ranks, in proportion to each node's tasks."""
    slots = dict.fromkeys(tasks, 0)
    loads = [(0.0, index, node) for index, node in enumerate(tasks)]
    for _ in range(size):
        _, index, node = loads[0]
        slots[node] += 1
        heapq.heapreplace(loads, (slots[node] / tasks[node], index, node))
    return list(slots.items())


def srun_on(node: str) -> list[str]:
    """A step that shares all that the job has on that node."""
    options = "--nodes=1 --ntasks=1 --overlap --whole --cpu-bind=none --mpi=none --quiet"
    return ["srun", *options.split(), "--job-name=ringfuse", f"--nodelist={node}"]
