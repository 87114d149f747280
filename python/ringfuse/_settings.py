"""Settings that Python reads too. The library's own reader is csrc/core/settings.cpp."""

from __future__ import annotations

import os


def setting(name: str) -> tuple[str, str]:
    """The variable that sets it, and its text. Both are empty if none does."""
    for variable in f"RINGFUSE_{name}", f"HOROVOD_{name}":
        if text := os.environ.get(variable, "").strip():
            return variable, text
    return "", ""
