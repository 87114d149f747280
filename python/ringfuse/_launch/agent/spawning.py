"""Starts a rank's process, or the host's sidecar.

A rank's spec has its `command`, its `variables` and the `local_size` among which the cores are
shared. It may have `has_stdin`, `takes_slot`, a `call` for `call.py`, a `directory`, the prefixes
of variables to `unset`, `defaults` for variables, and descriptors of `namespaces` to
enter.
"""

from __future__ import annotations

import ctypes
import math
import os
import signal
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

from ..._base.cgroup import Cgroup
from ..._base.port_guard import DAEMONS_VARIABLE, PEERS_VARIABLE
from ..._base.procfs import read_text
from ..grace import ENDING_SIGNALS, WARNING_SIGNALS
from .slots import Slot

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _setns = _libc.prctl, _libc.setns


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def start_rank(
    spec: Mapping[str, Any],
    forwarded: Mapping[bytes, bytes],
    slot: Slot | None,
    call: IO[bytes] | None,
) -> subprocess.Popen[bytes]:
    """On the main thread, since the process is killed when the thread that started it ends."""
    cores = slot.cores if slot else os.sched_getaffinity(0)

    def prepare() -> None:
        for namespace in spec.get("namespaces", ()):
            if _setns(namespace, 0):
                raise OSError(ctypes.get_errno())
        if "directory" in spec:
            os.chdir(spec["directory"])
        os.sched_setaffinity(0, cores)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Last, since new credentials clear it.

    environment = _environment(spec, forwarded, slot, cores)
    if call is not None:
        environment[b"RINGFUSE_CALL"] = b"%d" % call.fileno()
    own_stdin = None if spec.get("has_stdin") else subprocess.DEVNULL
    return subprocess.Popen(
        spec["command"],
        env=environment,
        stdin=slot.stdin if slot else own_stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=[each for each in (call and call.fileno(), slot and slot.pmi) if each],
        preexec_fn=prepare,
        start_new_session=True,  # By which its orphans are known.
    )


def why_not_started(program: str, error: Exception) -> str:
    why = getattr(error, "strerror", None) or "its directory cannot be entered"
    if not os.path.isfile(program):
        return why
    if program.endswith(".py"):
        return f"{why}. Put its interpreter before it, as in `python {program}`"
    path = program if os.sep in program else f"./{program}"
    if not os.access(program, os.X_OK):
        return f"{why}. It is not executable: run `chmod +x {path}`, and give it as {path}"
    return why if path == program else f"{why}. It is not on the PATH, so give it as {path}"


def start_sidecar(command: list[str]) -> subprocess.Popen[bytes]:
    """It must itself wait for the signals that end it."""

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, (*ENDING_SIGNALS, *WARNING_SIGNALS))
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)

    return subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=prepare)


def _environment(
    spec: Mapping[str, Any], forwarded: Mapping[bytes, bytes], slot: Slot | None, cores: set[int]
) -> dict[bytes, bytes]:
    base = dict(slot.environment if slot else os.environb)
    if base.pop(DAEMONS_VARIABLE.encode(), None) is not None:  # That guard was for mpirun.
        del base[b"LD_PRELOAD"], base[PEERS_VARIABLE.encode()]
    unset = tuple(map(os.fsencode, spec.get("unset", ())))
    environment = {k: v for k, v in {**base, **forwarded}.items() if not k.startswith(unset)}
    if not environment.get(b"OMP_NUM_THREADS"):
        share = _count_cores(os.sched_getaffinity(0)) // spec["local_size"]
        environment[b"OMP_NUM_THREADS"] = b"%d" % max(1, min(_count_cores(cores), share))
    if slot and slot.pmi is not None:
        environment[b"PMI_FD"] = b"%d" % slot.pmi
    return _encoded(spec["defaults"]) | environment | _encoded(spec["variables"])


def _encoded(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def _count_cores(cpus: Collection[int]) -> int:
    """Whole cores, not hardware threads, and no more than a container's quota."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({read_text(siblings.format(cpu)) or cpu for cpu in cpus})
    quota = Cgroup(Path("/")).cores
    return cores if quota >= cores else math.ceil(quota)
