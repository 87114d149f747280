"""Imports a framework that an adapter needs, or a package of an extra."""

from __future__ import annotations

import importlib
from typing import Any

_PACKAGES = {
    **{name: name for name in ("tensorflow", "torch", "keras", "jax", "optax")},
    **dict.fromkeys(("boto3", "fsspec", "s3fs"), "'ringfuse[jobs]'"),
    **dict.fromkeys(("jinja2", "plotly", "psutil", "pynvml"), "'ringfuse[profiler]'"),
    "pyinstrument": "pyinstrument",
    "tensorboard": "'ringfuse[tensorboard]'",
    "tf_keras": "tf-keras",
}


def require(module: str, adapter: str) -> Any:
    """Says what to install if `module` is missing, or the framework that it runs on."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if (package := _PACKAGES.get(missing)) is None:
            raise
        message = f"{adapter} needs {missing}, which is not installed: pip install {package}"
        raise ImportError(message, name=error.name) from None
