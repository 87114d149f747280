"""Measures every speed target beside the peers that are installed. `make bench` runs it."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import launching
import plots
import ringfuse
from launching import CROWDED, HERE, on_hosts, python_job, test_hosts
from targets import KIB, MIB, TARGETS, judge

FORMAT_VERSION = 1
NEED_HOSTS = ("network", "slow_links", "convergence", "tensorflow", "xla")


def sweep(race, smallest, largest, step=4):
    sizes = (smallest * step**power for power in range(64))
    return [f"{race}:{size}" for size in sizes if size <= largest]


def native(mpis, **_):
    for name, mpi in mpis.items():
        race = ("bfloat16", 8 * KIB, MIB) if name == "oneccl" else ("staged", 8, 256 * MIB)
        yield name, mpi.race(sweep(*race, 2))
    requests = sweep("zero_copy", MIB, 256 * MIB) + sweep("halves", MIB, 64 * MIB)
    for name in ("broadcast", "allgather", "reducescatter", "alltoall"):
        requests += sweep(name, 64 * KIB, 64 * MIB)
    yield "openmpi", mpis["openmpi"].race(requests)


def crowded(mpis, **_):
    two_cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    requests = sweep("allreduce", 64 * KIB, 64 * MIB)
    for ranks in (4, 8):
        mpirun = ["taskset", "-c", two_cores, "mpirun", *CROWDED, "-np", ranks]
        command = [*mpirun, mpis["openmpi"].program, "tcp", *requests]
        yield f"crowded/{ranks}", launching.records_of(command)


def python(horovod, **_):
    records = python_job("python_sums.py")
    if horovod:
        for ours, theirs in zip(
            records, launching.horovod_job(horovod, "python_sums.py", "horovod")
        ):
            ours.update(theirs)
    yield "python", records


def training(**_):
    yield "steps", python_job("training_steps.py", "cnn")
    yield "cnn", python_job("cnn_throughput.py")


def each_race(job, records):
    """As a job of its own, since a target takes the median of a job's records."""
    return ((f"{job}/{record['race']}", [record]) for record in records)


def job_with_support(script):
    support = HERE.parent / "tests/python/support"
    return launching.records_of([sys.executable, HERE / script], PYTHONPATH=str(support))


def distributed(**_):
    yield from each_race("c10d", python_job("c10d_calls.py"))
    yield "lm", python_job("lm_step.py", "one_host")
    yield from each_race("unchanged", job_with_support("unchanged_scripts.py"))


def on_each_transport(name):
    yield f"{name}/one_host", python_job(f"{name}.py")
    for controller in ("mpi", "gloo"):
        # A host of its own for each rank, whose messages go over loopback.
        program = sys.executable, HERE / f"{name}.py"
        apart = ["sh", "-c", 'RINGFUSE_HOST_ID=$$ exec "$0" "$1"', *program]
        run = [sys.executable, "-m", "ringfuse", "run", f"--{controller}", "-np", 2, *apart]
        lines = launching.output_of(run, OMPI_MCA_btl="self,tcp")
        yield f"{name}/{controller}", list(map(json.loads, re.findall("{.*}", lines)))


def footprint(**_):
    yield from on_each_transport("footprint")


def endurance(**_):
    yield from on_each_transport("endurance")


def recovery(**_):
    yield "recovery", launching.records_of([sys.executable, HERE / "recovery.py"])


def network(mpis, **_):
    program = mpis["openmpi"].program
    with test_hosts(4, "1gbit"):
        for way in ("mpi", "tcp"):
            for layout in ((1, 1), (1, 1, 1), (1, 1, 1, 1), (2, 2)):
                records = on_hosts(layout, program, way, f"compressed:{16 * MIB}")
                yield f"capped/{len(layout)}x{layout[0]}/{way}", records
        yield "late", on_hosts((1, 1, 1, 1), sys.executable, HERE / "late_rank.py")
        yield "overlap", on_two_hosts("training_steps.py", "overlap")
    requests = ["allreduce:8", "allreduce:256", f"allreduce:{8 * KIB}"]
    requests += sweep("allreduce", 128 * KIB, MIB, 2) + sweep("allreduce", 4 * MIB, 64 * MIB)
    for congestion_control in launching.congestion_controls():
        with test_hosts(2):
            launching.use_congestion_control(2, congestion_control)
            for way in ("mpi", "tcp"):
                records = on_hosts((1, 1), program, way, *requests)
                yield f"uncapped/{congestion_control}/{way}", records
    with test_hosts(2, "200mbit"):
        launching.output_of([launching.TESTHOSTS, "delay", "host2", 20])
        for way in ("mpi", "tcp"):
            yield f"distant/{way}", on_hosts((1, 1), program, way, f"alone:{16 * MIB}")


def on_two_hosts(script, *arguments):
    return on_hosts((1, 1), sys.executable, HERE / script, *arguments)


def slow_links(**_):
    with test_hosts(2, "1gbit"):
        yield "lm/capped", on_two_hosts("lm_step.py", "slow_link")
    with test_hosts(2, "100mbit"):
        yield "time_to_loss", on_two_hosts("convergence.py", "time_to_loss")
    yield from each_race("prediction", job_with_support("prediction.py"))


def convergence(**_):
    with test_hosts(2):
        yield from each_race("seeds", on_two_hosts("convergence.py", "seeds"))


def tensorflow(**_):
    script, quiet = (sys.executable, HERE / "tensorflow_step.py"), {"TF_CPP_MIN_LOG_LEVEL": "3"}
    with test_hosts(2, "1gbit"):
        yield "tensorflow/one_host", on_hosts((2,), *script, "127.0.0.1", "127.0.0.1", **quiet)
        yield "tensorflow/capped", on_hosts((1, 1), *script, "10.77.0.1", "10.77.0.2", **quiet)


def xla(**_):
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu"}
    with test_hosts(1):
        yield "xla", on_hosts((2,), sys.executable, HERE / "jax_step.py", **quiet)
        for backend in ("tensorflow", "jax"):
            script = sys.executable, HERE / "keras_xla_step.py"
            yield f"xla/{backend}", on_hosts((2,), *script, KERAS_BACKEND=backend, **quiet)


def jobs(**_):
    for record in launching.records_of([sys.executable, HERE / "training_jobs.py"]):
        yield f"jobs/{record.pop('case')}", [record]


def debugger(**_):
    for framework in ("torch", "tensorflow"):
        yield f"debugger/{framework}", python_job("debugger_steps.py", framework)
    yield "debugger", launching.records_of([sys.executable, HERE / "debugger_runs.py"])


def profiler(**_):
    for framework in ("torch", "tensorflow"):
        yield f"profiler/{framework}", python_job("profiler_steps.py", framework)
    yield "profiler", launching.records_of([sys.executable, HERE / "profiler_report.py"])


def growth(output, **_):
    build = output / "growth"
    without = [f"-DRINGFUSE_WITH_{part}=OFF" for part in ("MPI", "ONEDNN", "CUDA")]
    launching.output_of(["cmake", "-S", HERE.parent, "-B", build, "-G", "Ninja", *without])
    launching.output_of(["cmake", "--build", build, "--target", "ringfuse_growth"])
    yield "growth", launching.records_of([build / "benchmarks/native/ringfuse_growth"])


OF_COLLECTIVES = native, crowded, python, training, distributed, footprint, network, tensorflow
OTHERS = slow_links, convergence, xla, endurance, recovery, jobs, debugger, profiler, growth
PARTS = {part.__name__: part for part in (*OF_COLLECTIVES, *OTHERS)}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default="build/peers", help="see tools/bench-peers")
    parser.add_argument("--output", type=Path, default="build/bench", help="for the JSON and plots")
    parser.add_argument("--runs", type=int, default=1, help="figures are medians over them")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if options.output.is_file():
        parser.error(f"--output must be a directory, and {options.output} is a file")
    return options


def print_row(row):
    bound = f">= {row['at_least']}" if "at_least" in row else f"<= {row['at_most']}"
    job, size = row["worst_case"].values()
    figures = f"best {row['best']:6.3f}, worst {row['worst']:6.3f}"
    case = f"{job}, {plots.size_label(size)}" if size else job
    print(f"{row['title']:<56}{bound:<9}{row['verdict']:<8}{figures} ({case})")


def main():
    options = parse_options()
    peers, output = options.peers.resolve(), options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    found = launching.find_mpis(peers)
    mpis = {name: mpi for name, mpi in found.items() if mpi}
    horovod = peers / "horovod" if (peers / "horovod/bin/python").exists() else None
    absent = [name for name, peer in {**found, "horovod": horovod}.items() if not peer]
    parts = [name for name in options.only if name not in NEED_HOSTS or launching.can_make_hosts()]
    if {"native", "crowded", "network"} & set(parts):
        for mpi in mpis.values():
            mpi.build(output)

    records, failed = [], []
    for run in range(1, options.runs + 1):
        for name in parts:
            print(f"Run {run} of {options.runs}: {name}", flush=True)
            try:
                for job, fresh in PARTS[name](mpis=mpis, horovod=horovod, output=output):
                    records += [{"job": job, "run": run, **record} for record in fresh]
            except subprocess.CalledProcessError as error:
                failed.append(f"{name}: {error}")

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    results = {
        "ringfuse_bench_version": FORMAT_VERSION,
        "ringfuse": ringfuse.__version__,
        "processor": processor[1] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "mpis": {name: mpi.version() for name, mpi in mpis.items()},
        "absent_peers": absent,
        "failures": failed,
        "targets": [judge(target, records) for target in TARGETS],
        "records": records,
    }
    (output / "results.json").write_text(json.dumps(results, indent=1))
    plots.draw_all(records, output)
    measured = [row for row in results["targets"] if "worst" in row]
    for row in measured:
        print_row(row)
    if len(measured) < len(TARGETS):
        print(f"{len(TARGETS) - len(measured)} of the {len(TARGETS)} targets were not measured.")
    if absent:
        print(f"Not installed in {peers}: {', '.join(absent)}. tools/bench-peers installs them.")
    if parts != options.only:
        print("The jobs on test hosts were left out: they need root, and iproute2.")
    print(f"The results are in {output}.")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
