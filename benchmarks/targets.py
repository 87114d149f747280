"""The targets, and how each figure follows from the jobs' records."""

from __future__ import annotations

import contextlib
import re
import statistics
from collections import defaultdict
from operator import itemgetter
from typing import Callable, NamedTuple

KIB, MIB = 1 << 10, 1 << 20
MPIS = "openmpi|openmpi5|mpich|intel"
LINK_BYTES_A_MICROSECOND = 125


class Target(NamedTuple):
    title: str
    bound: float
    jobs: str  # A pattern, as is `races`.
    races: str
    figure: Callable[[dict], float]
    sizes: tuple[float, float] = (0, float("inf"))
    is_ceiling: bool = False


def over(numerator, denominator="ringfuse"):
    return lambda record: record[numerator] / record[denominator]


def of_wire_rate(record):
    hosts = int(re.match(r"capped/(\d+)", record["job"])[1])
    sent = 2 * record["bytes"] * (hosts - 1) / hosts
    return sent / LINK_BYTES_A_MICROSECOND / record["ringfuse"]


def faster_torch(record):
    return min(record["torch_contiguous"], record["torch_channels_last"]) / record["ringfuse"]


def slower_half(record):
    return max(record["float16"], record["bfloat16"]) / record["float32"]


def over_limit(record):
    return record["ringfuse"] / (record["mpi4py"] + record["wrapper"])


CALLS = "all_.*|broadcast|reduce_scatter"
SMALL, LARGE = (8, 32 * KIB), (64 * KIB, 256 * MIB)
# fmt: off
TARGETS = [
    Target("To 32 KiB: speedup over each MPI", 1, MPIS, "staged", over("mpi"), SMALL),
    Target("From 64 KiB: speedup over each MPI", 1, MPIS, "staged", over("mpi"), LARGE),
    Target("From 64 KiB: time over the staged loop's", 1.2,
           MPIS, "staged", over("ringfuse", "staged"), LARGE, is_ceiling=True),
    Target("In shared memory: time over the zero-copy loop's", 1.25,
           "openmpi", "zero_copy", over("ringfuse", "zero_copy"), is_ceiling=True),
    Target("Python, tensors: speedup over mpi4py", 1, "python", "blocking", over("mpi4py")),
    Target("Python, NumPy arrays: speedup over mpi4py", 1,
           "python", "blocking", over("mpi4py_numpy", "ringfuse_numpy")),
    Target("Python, a NumPy array of 8 B: speedup over mpi4py", 1.2,
           "python", "blocking", over("mpi4py_numpy", "ringfuse_numpy"), (8, 8)),
    Target("ResNet-50: speedup over Horovod", 6, "python", "resnet50", over("horovod")),
    Target("ResNet-50: speedup over mpi4py", 1.4, "python", "resnet50", over("mpi4py")),
    Target("1000 x 1 KiB: speedup over mpi4py", 1.2, "python", "many_small", over("mpi4py")),
    Target("DistributedOptimizer: speed of no communication", 0.93,
           "steps", "cnn_step", over("alone")),
    Target("Reference CNN: speed of twice one rank", 0.95,
           "cnn", "reference_cnn", over("one_rank")),
    Target("Reference CNN: speedup over DDP", 2, "cnn", "reference_cnn", faster_torch),
    *(Target(f"torch.distributed, {title}: time over the limit", bound,
             "c10d/.*", races, over_limit, sizes, is_ceiling=True)
      for what, races in (("collectives", CALLS), ("messages", "send_recv"))
      for title, bound, sizes in ((f"small {what}", 1.3, (0, MIB - 1)),
                                  (f"large {what}", 1.1, (MIB, 256 * MIB)))),
    Target("torch.distributed: speedup over Gloo", 2, "c10d/.*", ".*", over("gloo")),
    Target("Unchanged scripts: speedup over Gloo", 1, "unchanged/.*", ".*", over("gloo")),
    Target("DDP: speed of no communication", 0.96, "lm", "lm_step", over("alone", "ddp_ringfuse")),
    Target("FSDP2: speed on the fake back end", 0.95,
           "lm", "lm_step", over("fsdp_fake", "fsdp_ringfuse")),
    Target("tf.function step: speed of no communication", 0.9,
           "tensorflow/one_host", "tensorflow_step", over("alone")),
    Target("tf.function step: speedup over multi-worker", 1,
           "tensorflow/.*", "tensorflow_step", over("multi_worker")),
    Target("JAX step: speed of no communication", 0.93, "xla", "jax_step", over("alone")),
    *(Target(f"JAX step: speedup over {peer}", 1, "xla", "jax_step", over(peer))
      for peer in ("mpi4jax", "gloo")),
    Target("JAX step of one image: speedup over mpi4jax", 1,
           "xla", "jax_short_step", over("mpi4jax")),
    *(Target(f"Keras step under XLA, on {backend}: speed of no communication", 0.93,
             f"xla/{backend}", "keras_xla_step", over("alone"))
      for backend in ("tensorflow", "jax")),
    Target("16-bit floats: time over float32's", 1.3,
           "openmpi", "halves", slower_half, is_ceiling=True),
    Target("bfloat16: speedup over oneCCL", 1, "oneccl", "bfloat16", over("oneccl")),
    *(Target(f"{name}: speedup over Open MPI", 1, "openmpi", name, over("mpi"))
      for name in ("broadcast", "allgather", "reducescatter", "alltoall")),
    Target("4 and 8 ranks: speedup over Open MPI", 1, "crowded/.*", "allreduce", over("mpi")),
    Target("1 Gbit/s: share of the wire rate", 0.93, "capped/.*", "compressed", of_wire_rate),
    Target("1 Gbit/s: speedup from float16", 1.8,
           "capped/.*", "compressed", over("ringfuse", "float16")),
    *(Target(f"1 Gbit/s: speedup from {name}", bound,
             "capped/.x1/.*", "compressed", over("ringfuse", name))
      for name, bound in (("int8", 3.6), ("int4", 6.5))),
    *(Target(f"Uncapped, {title}, {way}, {control}: speedup over Open MPI", bound,
             f"uncapped/{control}/{way}", "allreduce", over("mpi"), sizes)
      for control in ("bbr", "cubic")
      for way, small in (("mpi", 0.95), ("tcp", 1))
      for title, bound, sizes in (("to 8 KiB", small, (8, 8 * KIB)),
                                  ("to 16 MiB", 1.2, (128 * KIB, 16 * MIB)),
                                  ("64 MiB", 2, (64 * MIB, 64 * MIB)))),
    Target("A late rank, 4 hosts, MPI: ms for a sum and a barrier", 4, "late", "late",
           lambda record: record["ringfuse"] / 1000, is_ceiling=True),
    Target("200 Mbit/s and 40 ms: share of the wire rate", 0.85, "distant/.*", "alone",
           lambda record: record["bytes"] / 25 / record["ringfuse"]),
    *(Target(f"1 Gbit/s, int8, {title}: {what}", bound, "lm/capped", "lm_step", over(rival, name))
      for title, name in (("optimizer", "optimizer__int8"), ("DDP", "ddp_ringfuse_int8_small"),
                          ("DDP's hook", "ddp_ringfuse_int8"))
      for what, bound, rival in (("speed of no communication", 0.9, "alone"),
                                 ("speedup over Gloo's fp16", 1.3, "ddp_gloo_fp16"))),
    *(Target(f"Time to a loss, {name}: speedup over Gloo's fp16", bound,
             "time_to_loss", "time_to_loss", over("gloo_fp16", name))
      for name, bound in (("int8", 1.7), ("int4", 2.5))),
    Target("int8 against exact training: standard errors", 2, "seeds/.*", ".*",
           lambda record: abs(record["int8"]) / record["int8_error"], is_ceiling=True),
    Target("The profiler's prediction: share that it is off by", 0.25, "prediction/.*", ".*",
           lambda record: abs(record["predicted"] / record["measured"] - 1), is_ceiling=True),
    Target("1 Gbit/s: share of the shorter part hidden", 0.7,
           "overlap", "overlap", over("hidden", "shorter")),
    Target("Timeline: time over the plain step's", 1.02,
           "steps", "cnn_step", over("timeline"), is_ceiling=True),
    Target("Idle or waiting: % of a core", 1, "footprint/.*", "waiting",
           lambda record: 100 * max(record["idle"], record["late_peer"]), is_ceiling=True),
    Target("Memory beyond the tensors: MiB", 32, "footprint/.*", "memory",
           lambda record: record["extra_mib"], is_ceiling=True),
    *(Target(f"A million operations: more {unit}", bound,
             "endurance/.*", "endurance", itemgetter(key), is_ceiling=True)
      for key, unit, bound in (("grown_mib", "MiB of memory", 4),
                               ("descriptors", "descriptors", 0))),
    Target("From a death to the next step: seconds", 0.5,
           "recovery", "recovery", itemgetter("median"), is_ceiling=True),
    Target("A training job: seconds beyond the script's own", 2, "jobs/.*", "job",
           lambda record: record["whole"] - record["script"], is_ceiling=True),
    Target("TensorBoard through S3: seconds to show a point", 5, "jobs/.*", "live",
           lambda record: record["slowest"], is_ceiling=True),
    Target("Debugger's defaults: time over the plain step's", 1.01,
           "debugger/.*", "debugger_step", over("defaults", "off"), is_ceiling=True),
    Target("Reductions at every step: time over the plain step's", 1.1,
           "debugger/.*", "debugger_step", over("reductions", "off"), is_ceiling=True),
    Target("Ten times the saved steps: time to open", 12,
           "debugger", "debugger_run", over("long", "short"), is_ceiling=True),
    Target("90,000 more saved steps: MiB of memory", 8, "debugger", "debugger_run",
           lambda record: record["grown_mib"], is_ceiling=True),
    Target("Profiler: time over the plain step's", 1.01,
           "profiler/.*", "profiler_step", itemgetter("whole"), is_ceiling=True),
    *(Target(f"Report of 64 hosts and 24 hours: {unit}", bound,
             "profiler", "profiler_report", itemgetter(key), is_ceiling=True)
      for key, unit, bound in (("seconds", "seconds", 60), ("page_mb", "MB of page", 10),
                               ("peak_mb", "MB of memory", 1000))),
]
# fmt: on


def medians(records, jobs, races, figure):
    """Over the runs, by job and size. A peer that is absent gives none."""
    figures = defaultdict(list)
    for record in records:
        if re.fullmatch(jobs, record["job"]) and re.fullmatch(races, record["race"]):
            with contextlib.suppress(KeyError):
                value = figure(record)
                figures[record["job"], record["bytes"]].append(value)
    return {case: statistics.median(values) for case, values in figures.items()}


def judge(target, records):
    """A target holds if it does in its worst case."""
    low, high = target.sizes
    figures = medians(records, target.jobs, target.races, target.figure)
    cases = sorted(
        (case for case in figures if low <= case[1] <= high),
        key=figures.get,
        reverse=target.is_ceiling,
    )
    row = {"title": target.title, "at_most" if target.is_ceiling else "at_least": target.bound}
    if not cases:
        return {**row, "verdict": "not measured"}
    worst = figures[cases[0]]
    holds = worst <= target.bound if target.is_ceiling else worst >= target.bound
    return {
        **row,
        "verdict": "holds" if holds else "missed",
        "worst": worst,
        "best": figures[cases[-1]],
        "worst_case": dict(zip(("job", "bytes"), cases[0])),
    }
