"""Where the modules that are loaded on first use lie, if this build has them."""

from pathlib import Path

from .. import _core

_FOLDER = Path(_core.__file__).parent / "lib"
MPI_MODULES = _FOLDER / "libringfuse_mpi_open.so", _FOLDER / "libringfuse_mpi_mpich.so"
CUDA_MODULE = _FOLDER / "libringfuse_cuda.so"
