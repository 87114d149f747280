"""Where Ringfuse keeps its records."""

import os
from pathlib import Path


def home() -> Path:
    """As in csrc/core/settings.cpp."""
    folder = os.path.expanduser(os.environ.get("RINGFUSE_HOME") or "~/.ringfuse")
    return Path(os.path.abspath(folder))
