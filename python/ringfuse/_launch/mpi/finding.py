"""Finds an MPI's launcher, and decides whether to use it."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

from ..._base.modules import MPI_MODULES

OPEN_MPI = "Open MPI"
_MAKERS = {"Open MPI": OPEN_MPI, "OpenRTE": OPEN_MPI, "Intel(R) MPI": "Intel MPI", "HYDRA": "MPICH"}


class Mpirun(NamedTuple):
    path: str
    maker: str  # Empty for one that Ringfuse cannot drive.
    version: str


def find_mpirun() -> Mpirun | None:
    path = shutil.which("mpirun")
    return None if path is None else _identify(path)


@functools.cache
def _identify(path: str) -> Mpirun:
    answer = output_of(path, "--version")
    maker = next((maker for word, maker in _MAKERS.items() if word in answer), "")
    version = re.search(r"\d+(\.\d+)+", answer)
    return Mpirun(path, maker, version[0] if version else "")


def output_of(*command: str) -> str:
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
