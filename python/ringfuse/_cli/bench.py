"""`ringfuse bench`: the native allreduce sweep, in nccl-tests' columns, beside a peer's."""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from .. import _core
from .._comm import world

if TYPE_CHECKING:
    from .._bench import Timings

_FLOAT_BYTES = 4
_LARGEST_BYTES = 4 << 30  # MPI counts elements in an int.
_PLACES = {"out_of_place": False, "in_place": True}


class _Contest(NamedTuple):
    peer: str
    description: str
    time_allreduce: dict[str, Callable[[int, bool], Timings]]  # By op.
    # What else is timed on ResNet-50's gradients, by its key in the report.
    on_gradients: dict[str, Callable[[list[int]], Timings]]


def _against_mpi() -> _Contest:
    if world.size() == 1:
        raise ValueError("the benchmark needs several ranks: mpirun -np 2 ringfuse bench")
    if world.communicator().transport() != "mpi":
        raise ValueError("the benchmark's peer is MPI, and this job runs over TCP; use mpirun")
    from .. import _bench

    communicator = world.communicator()
    one = functools.partial(_bench.time_allreduce, communicator)
    many = functools.partial(_bench.time_gradients, communicator)
    return _Contest("mpi", _bench.mpi_library(), {"sum": one}, {"resnet50": many})


def _against_nccl() -> _Contest:
    _core.find_gpus()  # It says what is missing.
    from .._gpu_bench import GpuBench

    bench = GpuBench(world.communicator())
    many = {"resnet50": bench.time_gradients, "packing": bench.time_packing}
    ops = {
        "sum": lambda count, in_place: bench.time_allreduce(count, in_place, False),
        "avg": lambda count, in_place: bench.time_allreduce(count, in_place, True),
    }
    return _Contest("nccl", bench.describe(), ops, many)


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+)\s*([KMG]?)(I?B)?", text.strip().upper())
    size = int(match[1]) << 10 * " KMG".index(match[2] or " ") if match else 0
    if not _FLOAT_BYTES <= size <= _LARGEST_BYTES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 4 to 4G, such as 64K")
    return size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Times float32 sums beside MPI's or NCCL's. Run it under mpirun."
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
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


def _wrong(timings: Timings) -> int:
    return sum(wrong for _, wrong in timings.values())


def _figures(size: int, ranks: int, peer: str, timings: Timings) -> dict[str, float]:
    ours, theirs = timings["ringfuse"][0], timings[peer][0]
    algbw = size / ours / 1e3
    return {
        "time_us": ours,
        "algbw": algbw,
        "busbw": algbw * 2 * (ranks - 1) / ranks,
        "wrong": _wrong(timings),
        f"{peer}_time_us": theirs,
        "speedup": theirs / ours,
    }


def _heading(ranks: int, peer: str, description: str) -> str:
    def line(first: str, *cells: str) -> str:
        return f"#{first:<35}" + 2 * " {:>10} {:>6} {:>6} {:>6} {:>10} {:>7}".format(*cells)

    return "\n".join(
        [
            f"# Ringfuse on {ranks} ranks, beside {description}",
            f"#{'':35}{'out-of-place':^51}{'in-place':^51}",
            line(
                "      size     count  type redop root",
                "time",
                "algbw",
                "busbw",
                "#wrong",
                peer.upper(),
                "speedup",
            ),
            line("       (B)", "(us)", "(GB/s)", "(GB/s)", "", "(us)", ""),
        ]
    )


def _line(row: dict[str, Any], peer: str) -> str:
    cells = " {time_us:10.2f} {algbw:6.2f} {busbw:6.2f} {wrong:6} {0:10.2f} {speedup:6.2f}x"
    return f"{row['size']:11} {row['count']:9} float   {row['op']}   -1" + "".join(
        cells.format(row[place][f"{peer}_time_us"], **row[place]) for place in _PLACES
    )


def run(options: argparse.Namespace) -> int:
    if options.min_bytes > options.max_bytes:
        raise ValueError(f"--max-bytes is below --min-bytes, which is {options.min_bytes}")
    # MPI_THREAD_MULTIPLE would slow the peer down, and blocking calls have no use for it.
    os.environ.setdefault("RINGFUSE_MPI_THREADS_DISABLE", "1")
    world.init()
    contest = _against_nccl() if options.device == "cuda" else _against_mpi()
    peer, ranks = contest.peer, world.size()

    def say(text: str) -> None:
        if world.rank() == 0 and not options.json:
            print(text, flush=True)

    report: dict[str, Any] = {"ranks": ranks, peer: contest.description, "allreduce": []}
    say(_heading(ranks, peer, contest.description))
    wrong = 0
    sizes = _sizes(options.min_bytes, options.max_bytes)
    for (op, time_one), size in itertools.product(contest.time_allreduce.items(), sizes):
        row: dict[str, Any] = {"size": size, "count": size // _FLOAT_BYTES, "op": op}
        for place, in_place in _PLACES.items():
            row[place] = _figures(size, ranks, peer, time_one(row["count"], in_place))
            wrong += row[place]["wrong"]
        report["allreduce"].append(row)
        say(_line(row, peer))

    counts = resnet50_gradient_counts()
    size = _FLOAT_BYTES * sum(counts)
    for key, time_them in {} if options.no_resnet else contest.on_gradients.items():
        timings = time_them(counts)
        times = {f"{name}_time_us": time for name, (time, _) in timings.items()}
        report[key] = {"tensors": len(counts), "size": size, "wrong": _wrong(timings), **times}
        wrong += _wrong(timings)
        listed = ", ".join(f"{name} {time:.0f}" for name, (time, _) in timings.items())
        heading = f"# ResNet-50's {len(counts)} gradients, {size} B"
        say(f"{heading}, in us: {listed}; {_wrong(timings)} wrong")
    if world.rank() == 0 and options.json:
        print(json.dumps(report))
    if wrong:
        raise ValueError(f"{wrong} elements were wrong")
    return 0
