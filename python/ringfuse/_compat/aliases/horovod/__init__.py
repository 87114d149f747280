"""Horovod's names for Ringfuse. These modules only re-export."""

from . import common, runner  # noqa: F401
from .runner import run

__all__ = ["run"]
__version__ = "0.28.1"  # The release whose interface this is.
