"""`ringfuse bench`: the native allreduce sweep, in nccl-tests' columns, beside MPI's."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .. import _job

if TYPE_CHECKING:
    from .._bench import Timing

_FLOAT_BYTES = 4
_LARGEST_BYTES = 4 << 30  # MPI counts elements in an int.
_PLACES = {"out_of_place": False, "in_place": True}


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+)\s*([KMG]?)(I?B)?", text.strip().upper())
    size = int(match[1]) << 10 * " KMG".index(match[2] or " ") if match else 0
    if not _FLOAT_BYTES <= size <= _LARGEST_BYTES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 4 to 4G, such as 64K")
    return size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Times float32 sums beside MPI_Allreduce. Run it under mpirun."
    parser.add_argument(
        "--min-bytes", type=_byte_count, default="8", metavar="SIZE", help="default: 8"
    )
    parser.add_argument(
        "--max-bytes", type=_byte_count, default="256M", metavar="SIZE", help="default: 256M"
    )
    parser.add_argument("--no-resnet", action="store_true", help="skip ResNet-50's gradients")
    parser.add_argument("--json", action="store_true", help="print one line of JSON instead")
    parser.set_defaults(run=run)


def resnet50_gradient_counts() -> list[int]:
    """The element counts of ResNet-50's 161 parameters."""

    def convolution(inputs: int, outputs: int, side: int) -> list[int]:
        return [inputs * outputs * side * side, outputs, outputs]  # With its batch norm's two.

    counts, inputs = convolution(3, 64, 7), 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        narrow, wide = 64 << stage, 256 << stage
        counts += convolution(inputs, wide, 1)
        for _ in range(blocks):
            counts += convolution(inputs, narrow, 1) + convolution(narrow, narrow, 3)
            counts += convolution(narrow, wide, 1)
            inputs = wide
    return [*counts, inputs * 1000, 1000]


def _sizes(smallest: int, largest: int) -> Iterator[int]:
    size = smallest - smallest % _FLOAT_BYTES
    while size <= largest:
        yield size
        size *= 2


def _figures(size: int, ranks: int, timings: dict[str, Timing]) -> dict[str, float]:
    ours, theirs = timings["ringfuse"], timings["mpi"]
    algbw = size / ours.microseconds / 1e3
    return {
        "time_us": ours.microseconds,
        "algbw": algbw,
        "busbw": algbw * 2 * (ranks - 1) / ranks,
        "wrong": ours.wrong + theirs.wrong,
        "mpi_time_us": theirs.microseconds,
        "speedup": theirs.microseconds / ours.microseconds,
    }


def _heading(ranks: int, mpi: str) -> str:
    def line(first: str, *cells: str) -> str:
        return f"#{first:<35}" + 2 * " {:>10} {:>6} {:>6} {:>6} {:>10} {:>7}".format(*cells)

    return "\n".join(
        [
            f"# Ringfuse on {ranks} ranks, beside {mpi}",
            f"#{'':35}{'out-of-place':^51}{'in-place':^51}",
            line(
                "      size     count  type redop root",
                "time",
                "algbw",
                "busbw",
                "#wrong",
                "MPI",
                "speedup",
            ),
            line("       (B)", "(us)", "(GB/s)", "(GB/s)", "", "(us)", ""),
        ]
    )


def _line(row: dict[str, Any]) -> str:
    cells = (
        " {time_us:10.2f} {algbw:6.2f} {busbw:6.2f} {wrong:6} {mpi_time_us:10.2f} {speedup:6.2f}x"
    )
    return f"{row['size']:11} {row['count']:9} float   sum   -1" + "".join(
        cells.format(**row[place]) for place in _PLACES
    )


def run(options: argparse.Namespace) -> int:
    if options.min_bytes > options.max_bytes:
        raise ValueError(f"--max-bytes is below --min-bytes, which is {options.min_bytes}")
    # MPI_THREAD_MULTIPLE would slow the peer down, and blocking calls have no use for it.
    os.environ.setdefault("RINGFUSE_MPI_THREADS_DISABLE", "1")
    _job.init()
    communicator, ranks = _job.communicator(), _job.size()
    if ranks == 1:
        raise ValueError("the benchmark needs several ranks: mpirun -np 2 ringfuse bench")
    from .. import _bench  # Loads MPI, which the other commands do without.

    def say(text: str) -> None:
        if _job.rank() == 0 and not options.json:
            print(text, flush=True)

    report: dict[str, Any] = {"ranks": ranks, "mpi": _bench.mpi_library(), "allreduce": []}
    say(_heading(ranks, report["mpi"]))
    wrong = 0
    for size in _sizes(options.min_bytes, options.max_bytes):
        row: dict[str, Any] = {"size": size, "count": size // _FLOAT_BYTES}
        for place, in_place in _PLACES.items():
            timings = _bench.time_allreduce(communicator, row["count"], in_place)
            row[place] = _figures(size, ranks, timings)
            wrong += row[place]["wrong"]
        report["allreduce"].append(row)
        say(_line(row))

    if not options.no_resnet:
        counts = resnet50_gradient_counts()
        timings = _bench.time_gradients(communicator, counts)
        resnet = {"tensors": len(counts), "size": _FLOAT_BYTES * sum(counts)}
        resnet["wrong"] = sum(timing.wrong for timing in timings.values())
        times = {f"{name}_time_us": timing.microseconds for name, timing in timings.items()}
        report["resnet50"] = {**resnet, **times}
        wrong += resnet["wrong"]
        say(
            "# ResNet-50's {tensors} gradients, {size} B, in us: fused {fused_time_us:.0f}, "
            "one by one {unfused_time_us:.0f}, MPI one by one {mpi_time_us:.0f}; "
            "{wrong} wrong".format(**report["resnet50"])
        )
    if _job.rank() == 0 and options.json:
        print(json.dumps(report))
    if wrong:
        raise ValueError(f"{wrong} elements were wrong")
    return 0
