from ringfuse.torch import *  # noqa: F403

from . import compression, functions, mpi_ops, optimizer, sync_batch_norm  # noqa: F401
