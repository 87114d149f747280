from importlib import import_module as _import

from ringfuse.torch import *  # noqa: F403

from . import compression, functions, mpi_ops, optimizer, sync_batch_norm  # noqa: F401

elastic = _import(".elastic", __name__)  # `from . import` would find the name that is there.
