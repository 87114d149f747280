"""What this build can do, and what the running job uses, by Horovod's names."""

from __future__ import annotations

from .. import _core
from .._base.modules import CUDA_MODULE, MPI_MODULES
from . import world


def mpi_built() -> bool:
    """Whether this build can run over MPI."""
    return all(module.exists() for module in MPI_MODULES)


def gloo_built() -> bool:
    """True: Ringfuse's own TCP transport does what Gloo does for Horovod."""
    return True


def cuda_built() -> bool:
    """Whether this build takes tensors on NVIDIA's GPUs."""
    return CUDA_MODULE.exists()


def nccl_built() -> int:
    """The version code of the NCCL that GPU tensors would use, or 0 if there is none."""
    try:
        return _core.find_nccl()[0]
    except _core.RingfuseError:
        return 0


def ddl_built() -> bool:
    """False: Ringfuse does not use IBM's DDL."""
    return False


def ccl_built() -> bool:
    """False: Ringfuse does not use oneCCL."""
    return False


def rocm_built() -> bool:
    """False: Ringfuse does not run on AMD's GPUs."""
    return False


def mpi_enabled() -> bool:
    """Whether the job runs over MPI. One that needs no transport counts as the build's default."""
    running = world.current
    transport = "none" if running is None else running.transport()
    return transport == "mpi" or (transport == "none" and mpi_built())


def gloo_enabled() -> bool:
    """Whether the job runs over the TCP transport."""
    return not mpi_enabled()


def mpi_threads_supported() -> bool:
    """Whether any thread may call MPI while Ringfuse does, as with mpi4py."""
    running = world.communicator()
    if not mpi_enabled():
        raise ValueError("MPI is not enabled: this job runs over TCP")
    return running.transport_allows_threads()
