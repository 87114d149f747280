"""The files of a profile, as docs/profiler-format.md describes them."""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.documents import dump_stored, load_stored
from .._storage.runs import impatient_store
from .._storage.store import Store, join

LATEST_TIME = 1e11  # Seconds since the epoch. A later one is damage.
MANIFEST = "profile.json"
SAMPLES, TABLES = "system/incremental", "system/tables"
EVENTS, WORKERS = "framework/pevents", "framework/workers"

Table = NDArray[Any]

PHASES = ("data", "forward", "backward", "optimizer", "other", "waiting", "transfer")
OF_GPUS = ("gpu_transferring", "gpu_delay")  # A table need not have these.
SUMMED = (
    *PHASES,
    *("transfers", "transferring", "bytes", "network_bytes", "compressible_bytes"),
    *("small_calls", "small_calling", "small_blocked"),
    *OF_GPUS,
)
# `StepTimes` in csrc/tracing/phase_timer.h.
STEP = np.dtype([(n, "f8") for n in ("number", "trains", "begin", *SUMMED, "round", "agreed")])
# The sums of the steps of one kind in a stretch of time, and of its threads' time.
SLICE = np.dtype(
    [(n, "<f8") for n in ("kind", "begin", "end", "steps", *SUMMED, "running", "queued")]
)
BUCKET = math.log(1.02)  # The width of a bucket of step durations, on a log scale.


class Kind(enum.IntEnum):
    STARTING = 0  # Before the process joined a job.
    UNDIVIDED = 1  # After that, and before its first step.
    TRAIN = 2
    EVAL = 3
    UNUSUAL = 4  # Warming up, or slowed by a detailed window.


def hour_of(seconds: float) -> str:
    return time.strftime("%Y%m%d%H", time.gmtime(seconds))


def write_manifest(run: str, hosts: Mapping[str, Sequence[int]], debug: str | None) -> None:
    """`hosts` has each host's ranks, where they are known. `debug` is the debugger's run."""
    if impatient_store().exists(join(run, MANIFEST)):
        raise ValueError(f"{run} already holds a profile: remove it, or choose another folder")
    ranks = {name: list(each) for name, each in hosts.items()}
    write_json(join(run, MANIFEST), {"began": time.time(), "hosts": ranks, "debug": debug})


def write_json(uri: str, content: Mapping[str, Any]) -> None:
    Store().write(uri, [dump_stored(content)])


def checked(content: dict[str, Any], **kinds: Any) -> dict[str, Any]:
    """Raises a `TypeError` unless each of those keys has a value of its kind."""
    if not all(isinstance(content.get(key), kind) for key, kind in kinds.items()):
        raise TypeError
    return content


def append(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def append_rows(path: Path, rows: Table) -> None:
    header = dump_stored({"columns": rows.dtype.descr}) + b"\n"
    append(path, (b"" if path.exists() else header) + rows.tobytes())


def read_rows(uri: str) -> Table:
    """All the whole ones."""
    data = Store().read_at_once(uri)
    start = data.find(b"\n") + 1
    header = load_stored(uri, data[:start])
    try:
        dtype = np.dtype(list(map(tuple, header["columns"])))
        rows = np.frombuffer(data, dtype, (len(data) - start) // dtype.itemsize, start)
        times = rows["time" if "time" in (dtype.names or ()) else "end"]
        if not ((times >= 0) & (times < LATEST_TIME)).all():
            raise ValueError
        return rows if times.all() else rows[times > 0]  # A host that crashes may leave zeros.
    except (ValueError, LookupError, TypeError, ZeroDivisionError):
        raise ValueError(f"{uri} is damaged") from None
