from ringfuse.tensorflow import *  # noqa: F403

from ..common.util import gpu_available  # noqa: F401
from . import compression, functions, mpi_ops, sync_batch_norm, util  # noqa: F401
from .util import _executing_eagerly  # noqa: F401
