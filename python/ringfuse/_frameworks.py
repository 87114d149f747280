"""Imports a framework that an adapter needs."""

from __future__ import annotations

import importlib
from typing import Any

_PACKAGES = {"tensorflow": "tensorflow", "torch": "torch", "keras": "keras", "tf_keras": "tf-keras"}


def require(module: str, adapter: str) -> Any:
    """Says what to install if `module` is missing, or the framework that it runs on."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = _PACKAGES.get((error.name or "").partition(".")[0])
        if package is None:
            raise
        message = f"{adapter} needs {package}, which is not installed: pip install {package}"
        raise ImportError(message, name=error.name) from None
