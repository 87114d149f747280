"""Times `ringfuse report` on a generated run: 64 hosts of 8 GPUs and 8 ranks, for 24 hours.

The tables have every sample, at 500 ms. The JSON files, which the report lists but reads only for
the last minute, have one sample each before that: whole, they would be over 50 GB.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from ringfuse.profiler import _format as form
from ringfuse.profiler._record.sampler import HostFiles
from ringfuse.profiler._samples import (
    CPU,
    GPU,
    GPU_MEMORY,
    IO_WAIT,
    MEMORY,
    RATES,
    Reading,
    SystemEvent,
    as_lines,
    table_of,
)

HOSTS, GPUS, HOURS, SLICES, LATE_RANK, START = 64, 8, 24, 1800, 300, 1_800_000_000
STEP = {"data": 0.004, "forward": 0.06, "backward": 0.11, "optimizer": 0.01, "transfer": 0.01}
READINGS = [
    *(Reading("cpu", f"cpu{n}", *pair) for n in range(8) for pair in ((CPU, 80), (IO_WAIT, 2))),
    *(
        Reading("gpu", f"gpu{n}", *pair)
        for n in range(GPUS)
        for pair in ((GPU, 90), (GPU_MEMORY, 80))
    ),
    Reading("memory", MEMORY, "", 50),
    *(Reading(kind, name, "", 1e8) for name, kind in RATES.items()),
]
random = np.random.default_rng(0)


def write_host(run, host):
    files, end = HostFiles(run, host), START + 3600 * HOURS
    row = table_of(SystemEvent(*each, host, START) for each in READINGS)
    for hour in range(START, end, 3600):
        rows = np.repeat(row, 7200)
        for name in set(row.dtype.names) - {"time"}:
            rows[name] *= random.uniform(0.95, 1.05, len(rows))
        rows["time"] = hour + np.arange(len(rows)) / 2
        files.add_rows(rows)
    line = as_lines([SystemEvent(*READINGS[0], host, START)])
    for minute in range(START, end, 60):
        path = run / form.SAMPLES / form.hour_of(minute) / f"{minute}.{host}.json"
        form.append(path, line.replace(str(START).encode(), str(minute).encode()))
    for sample in range(119):
        files.add(end + sample / 2, READINGS)


def write_rank(run, rank, host):
    times = {**STEP, "other" if rank == LATE_RANK else "waiting": 0.06}
    rows, seconds = np.zeros(SLICES, form.SLICE), 3600 * HOURS / SLICES
    rows["kind"], rows["begin"] = form.Kind.TRAIN, START + seconds * np.arange(SLICES)
    rows["end"], rows["steps"] = rows["begin"] + seconds, round(seconds / sum(times.values()))
    for name, each in {**times, "transfers": 4, "transferring": 0.05, "bytes": 1e8}.items():
        rows[name] = each * rows["steps"] * random.uniform(0.98, 1.02, SLICES)
    buckets = np.log(sum(times.values())) / form.BUCKET + random.normal(0, 5, 300_000)
    durations = dict(
        zip(*(each.tolist() for each in np.unique(buckets.astype(int), return_counts=True)))
    )
    header = {"rank": rank, "ranks": HOSTS * GPUS, "host": host, "cores": 8, "first_pass": START}
    header |= {"imports": 0, "joining": 0, "notes": [], "closed": True}
    form.append_rows(run / form.WORKERS / f"{rank}.bin", rows)
    form.write_json(
        f"{run}/{form.WORKERS}/{rank}.json", {**header, "durations": {"TRAIN": durations}}
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        for rank in range(HOSTS * GPUS):
            write_rank(run, rank, host := f"algo-{rank // GPUS + 1}")
            if rank % GPUS == 0:
                write_host(run, host)
        (run / "training_job_end.ts").touch()
        start = time.perf_counter()
        printed = subprocess.check_output(
            [sys.executable, "-m", "ringfuse", "report", run, "--json"]
        )
        seconds = time.perf_counter() - start
        first, size = json.loads(printed)[0], (run / "profiler-report.html").stat().st_size
    assert (first["rule"], first["rank"]) == ("Straggler", LATE_RANK), first
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    figures = {"seconds": seconds, "page_mb": size / 1e6, "peak_mb": peak / 1e6}
    print(json.dumps({"race": "profiler_report", "bytes": 0, **figures}))


if __name__ == "__main__":
    main()
