"""Where the modules that are loaded on first use lie, if this build has them."""

from pathlib import Path

from .. import _core

MPI_MODULE = Path(_core.__file__).parent / "lib" / "libringfuse_mpi.so"
CUDA_MODULE = MPI_MODULE.with_name("libringfuse_cuda.so")
