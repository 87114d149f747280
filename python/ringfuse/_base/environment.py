"""The environment variables that several parts of Ringfuse read."""

from __future__ import annotations

import json
import os
from pathlib import Path

# The launcher or a job puts a whole config in these. That turns on capture with no script change.
DEBUG_VARIABLE, PROFILE_VARIABLE = "RINGFUSE_DEBUG", "RINGFUSE_PROFILE"

REPLACE_VARIABLE = "RINGFUSE_REPLACE"
COMPRESSION_VARIABLE = "RINGFUSE_COMPRESSION"
COMPRESSIONS = "none", "fp16", "bf16", "int8", "int4"  # In the order of the core's numbers.
# MASTER_ADDR and MASTER_PORT as `ringfuse run` set them, which tells them from a script's own.
LAUNCHERS_MASTER = "RINGFUSE_AGENT_MASTER"

TORCHRUNS_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK"
# The same three, as other launchers give them.
LAUNCHERS_VARIABLES = (
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


def launched_rank_and_size() -> tuple[int, int] | None:
    """What a launcher says, before `init`. The tasks of an `srun` may be separate programs."""
    for rank, size, _ in (*LAUNCHERS_VARIABLES[:2], TORCHRUNS_VARIABLES):
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "").isdecimal():
            return int(os.environ[rank]), int(os.environ[size])
    return None


def is_replaced(library: str) -> bool:
    """Whether Ringfuse is to stand in for "gloo", or for "sagemaker"."""
    text = os.environ.get(REPLACE_VARIABLE, "")
    names = text.lower().replace(",", " ").split()
    if not set(names) <= {"gloo", "sagemaker"}:
        raise ValueError(
            f"{REPLACE_VARIABLE} must be gloo, sagemaker, both with a comma, or empty, not {text!r}"
        )
    return library in names


def asked_compression() -> str:
    """One of `COMPRESSIONS`, or empty to leave each script its own choice."""
    text = os.environ.get(COMPRESSION_VARIABLE, "").strip()
    if text.lower() not in ("", *COMPRESSIONS):
        raise ValueError(
            f"{COMPRESSION_VARIABLE} must be one of {', '.join(COMPRESSIONS)}, not {text!r}"
        )
    return text.lower()


# As in csrc/core/settings.cpp.
def setting(name: str) -> tuple[str, str]:
    """The variable that sets it and its text, both empty if none does."""
    for variable in f"RINGFUSE_{name}", f"HOROVOD_{name}":
        if text := os.environ.get(variable, "").strip():
            return variable, text
    return "", ""


def home() -> Path:
    """Where Ringfuse keeps its records."""
    folder = os.path.expanduser(os.environ.get("RINGFUSE_HOME") or "~/.ringfuse")
    return Path(os.path.abspath(folder))


def profile_spec(run: str, config: object, path: str | None) -> str:
    """The value of `PROFILE_VARIABLE`. `config` holds where the file at `path` cannot be read."""
    return json.dumps({"run": run, "config": config, "path": path})
