"""What `horovodrun --check-build` prints."""

from __future__ import annotations

import importlib.util

from ..._comm import features
from ..._core import __version__

HOROVOD_VERSION = "0.28.1"


def format_build() -> str:
    """In Horovod's layout."""

    def adapts(framework: str) -> bool:
        return all(importlib.util.find_spec(name) for name in (framework, f"ringfuse.{framework}"))

    transports = {"MPI": features.mpi_built(), "Gloo": features.gloo_built()}
    sections = {
        "Frameworks": {
            "TensorFlow": adapts("tensorflow"),
            "PyTorch": adapts("torch"),
            "MXNet": False,
        },
        "Controllers": transports,
        "Tensor Operations": {
            "NCCL": bool(features.nccl_built()),
            "DDL": features.ddl_built(),
            "CCL": features.ccl_built(),
            **transports,
        },
    }
    lines = [f"Horovod v{HOROVOD_VERSION}:"]
    for title, entries in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if present else ' '}] {name}" for name, present in entries.items()]
    return "\n".join([*lines, "", f"Provided by Ringfuse {__version__}."])
