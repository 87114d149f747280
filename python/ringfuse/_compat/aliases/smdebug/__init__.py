"""SageMaker Debugger's names for Ringfuse's debugger. These modules only re-export."""

from ringfuse.debugger import *  # noqa: F403

__version__ = "1.0.34"  # The release whose interface this is.
