"""Checks this machine: what was built and found, and whether it works."""

from __future__ import annotations

import contextlib
import faulthandler
import glob
import importlib.metadata
import importlib.util
import io
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from typing import Callable

import numpy as np

from ... import _core, allreduce
from ..._base import modules
from ..._base.procfs import read_text
from ..._comm import features, world
from ..._core import __version__
from ..._launch.function import run
from ..._launch.mpi.finding import find_mpirun
from .checks import Check, cause_of

_SELF_TEST_SECONDS = 60
_NVIDIA = "0x10de"  # Its PCI vendor id.
_GPU_FILES = "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"
_REINSTALL = "then `pip install --force-reinstall --no-cache-dir` Ringfuse"


def examine() -> Iterator[Check]:
    python = f"Python {platform.python_version()} at {sys.executable}"
    yield Check("ringfuse", "ok", f"{__version__}, on {python}")
    for framework in "torch", "tensorflow", "keras":
        yield _package(framework, f"pip install {framework}")
    yield _found(
        "onednn",
        importlib.util.find_spec("ringfuse._cnn") and "built",
        "not built, so there is no `ringfuse cnn`",
        f"install oneDNN with its headers (libdnnl-dev), {_REINSTALL}",
    )
    yield _found(
        "mpi module",
        features.mpi_built() and "for Open MPI, and for MPICH, Intel MPI and Cray's",
        "not built, so jobs run over TCP only",
        f"leave RINGFUSE_WITH_MPI on, {_REINSTALL}",
    )
    for check in _examine_gpus():
        yield check if has_nvidia_gpu() else _without_a_gpu(check)
    mpirun = find_mpirun()
    yield _found(
        "mpirun",
        mpirun and mpirun.maker and f"{mpirun.maker} {mpirun.version} at {mpirun.path}",
        "none of Open MPI, MPICH or Intel MPI is first on the PATH, so `ringfuse run` uses TCP",
        "for InfiniBand or EFA between CPUs, install one, such as openmpi-bin",
    )
    yield _found(
        "ssh", shutil.which("ssh"), "not on the PATH, so jobs stay on one host", "install OpenSSH"
    )
    yield _self_test(use_mpi=False)
    if features.mpi_built() and mpirun and mpirun.maker:
        yield _self_test(use_mpi=True)


def has_nvidia_gpu() -> bool:
    """With or without a driver. WSL and some sandboxes show no PCI device, but have its files."""
    vendors = map(read_text, glob.glob("/sys/bus/pci/devices/*/vendor"))
    return _NVIDIA in map(str.strip, vendors) or any(map(os.path.exists, _GPU_FILES))


def _without_a_gpu(check: Check) -> Check:
    """Nothing is worth installing then."""
    detail = "this machine has no NVIDIA GPU" if check.name == "gpus" else check.detail
    return check._replace(detail=detail, fix=None)


def _examine_gpus() -> Iterator[Check]:
    yield _found(
        "cuda module",
        features.cuda_built() and str(modules.CUDA_MODULE),
        "not built, so tensors must be on the CPU",
        f"install the CUDA toolkit, put nvcc on the PATH, {_REINSTALL}",
    )
    if not features.cuda_built():
        return
    probes: dict[str, Callable[[], str]] = {
        "gpus": lambda: "; ".join(_core.find_gpus()),
        "nccl": lambda: "version code {} at {}".format(*_core.find_nccl()),
    }
    for name, probe in probes.items():
        try:
            yield Check(name, "ok", probe())
        except _core.RingfuseError as error:
            cause, _, fix = str(error).partition(". ")
            yield Check(name, "absent", f"{cause}, so the module is idle", fix or None)


def _found(name: str, detail: object, consequence: str, fix: str) -> Check:
    return Check(name, "ok", str(detail)) if detail else Check(name, "absent", consequence, fix)


def _package(name: str, fix: str) -> Check:
    try:
        return Check(name, "ok", importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return Check(name, "absent", "not installed", fix)


def _exchange() -> None:
    """On each rank: one allreduce through shared memory, and one through the network."""
    faulthandler.dump_traceback_later(_SELF_TEST_SECONDS, exit=True)
    for prefix in ("RINGFUSE", "HOROVOD"):
        os.environ.pop(f"{prefix}_TIMELINE", None)  # It would overwrite the user's.
    values = np.arange(100_000, dtype=np.float32)
    for algorithm in ("auto", "ring"):
        os.environ["RINGFUSE_ALGORITHM"] = algorithm
        world.init()
        average = allreduce(values + 2 * world.rank())
        world.shutdown()
        if not np.array_equal(average, values + 1):
            raise ArithmeticError(f"the {algorithm} allreduce gave a wrong result")


def _self_test(use_mpi: bool) -> Check:
    name = "self-test mpi" if use_mpi else "self-test tcp"
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            run(_exchange, num_proc=2, use_mpi=use_mpi, use_gloo=not use_mpi)
    except (OSError, RuntimeError, ValueError) as error:
        return Check(name, "failed", cause_of(error), _fix_for(cause_of(error), use_mpi))
    if "no shared memory" in output.getvalue():
        fix = "allow memfd_create, and raise `ulimit -f`"
        return Check(name, "failed", "correct, but slow: the ranks cannot share memory", fix)
    return Check(name, "ok", "2 ranks averaged correctly, in shared memory and over the network")


def _fix_for(cause: str, use_mpi: bool) -> str:
    if "but it must be" in cause or "the start timeout" in cause:
        return "correct that variable, or unset it"
    if use_mpi:
        return (
            "name that mpirun's library in RINGFUSE_MPI_LIBRARY, or put another MPI first on the "
            "PATH; meanwhile `ringfuse run --gloo` needs no MPI"
        )
    return "allow connections over the loopback interface, and Unix sockets"
