"""The files of a run, as docs/debugger-format.md describes them."""

from __future__ import annotations

import json
import math
import struct
from typing import Any, NamedTuple

from .._base.documents import FORMAT_VERSION, load_stored
from .._storage.runs import mark_end
from .._storage.store import Store, join

EVENTS_HEADER = f"ringfuse events {FORMAT_VERSION}\n".encode()
STATISTICS = struct.Struct("<13d")


class Field(NamedTuple):
    """One tensor of a step. Its bytes are the statistics, if any, and then the elements, if raw."""

    name: str
    dtype: str  # NumPy's code for the elements, such as "<f4", or "" if they are not kept.
    shape: tuple[int, ...]
    reductions: tuple[str, ...]

    def statistics_bytes(self) -> int:
        return STATISTICS.size if self.reductions else 0

    def element_bytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype[2:] or 0)


class Statistics(NamedTuple):
    """The C++ kernel's struct, and the number of elements."""

    min: float
    max: float
    sum: float
    variance: float
    abs_min: float
    abs_max: float
    abs_sum: float
    abs_variance: float
    square_sum: float
    product: float
    zeros: float
    nans: float
    infinities: float
    size: int

    @classmethod
    def unpack(cls, data: bytes | memoryview, size: int) -> Statistics:
        return cls._make((*STATISTICS.unpack(data), size))

    def reduction(self, name: str, of_magnitudes: bool = False) -> float:
        prefix = "abs_" if of_magnitudes else ""
        if name == "mean":
            return self.reduction("sum", of_magnitudes) / self.size if self.size else math.nan
        if name == "std":
            return math.sqrt(self.reduction("variance", of_magnitudes))
        if name == "prod":
            return abs(self.product) if of_magnitudes else self.product
        if name in ("l1", "l2"):
            return self.abs_sum if name == "l1" else math.sqrt(self.square_sum)
        return float(getattr(self, prefix + name))


def for_json(number: float) -> float | str:
    """JSON has no NaN and no infinity. `float` reads both forms."""
    return number if math.isfinite(number) else str(number)


def header_file(rank: int) -> str:
    return f"collections/worker_{rank}.json"


def segment_file(kind: str, rank: int, attempt: str, number: int) -> str:
    suffix = {"index": "jsonl", "events": "bin"}[kind]
    return f"{kind}/worker_{rank}/{attempt}/{number:06}.{suffix}"


def read_header(uri: str) -> dict[str, Any]:
    return load_stored(uri, Store().read_at_once(uri))


def close_worker(run: str, rank: int) -> None:
    """For runs that no launcher or job looks after. The last worker to close marks the end."""
    header = read_header(own := join(run, header_file(rank)))
    Store().write(own, [json.dumps({**header, "closed": True}).encode()])
    others = (join(run, header_file(other)) for other in range(header["workers"]))
    if all(Store().exists(uri) and read_header(uri).get("closed") for uri in others):
        mark_end(run)
