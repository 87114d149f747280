"""Finds the peers, builds the native races against each MPI, and runs jobs."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import ringfuse

HERE = Path(__file__).resolve().parent
INSTALLED = Path(ringfuse.__file__).parent
TESTHOSTS = str(HERE.parent / "tools" / "testhosts")
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "TESTHOSTS": f"bench{os.getpid()}",
}
UNBOUND = ["--bind-to", "none"]
# With more ranks than cores, Open MPI is at its best if it yields.
CROWDED = [*UNBOUND, "--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]


def output_of(command, **variables):
    command = list(map(str, command))
    environment = {**os.environ, **ENVIRONMENT, **variables}
    return subprocess.run(
        command,
        env=environment,
        check=True,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    ).stdout


def records_of(command, **variables):
    lines = output_of(command, **variables).splitlines()
    records = [json.loads(line) for line in lines if line.startswith("{")]
    if any(record.pop("wrong", 0) for record in records):
        sys.exit(f"{command} gave wrong results")
    return records


@dataclass
class Mpi:
    name: str
    mpirun: list
    compiler: list  # With what finds its header.
    libraries: list
    variables: dict

    def build(self, directory):
        self.program = directory / f"beside_{self.name}"
        sources = [HERE / "native/beside_mpi.cpp", HERE.parent / "csrc/bench/race.cpp"]
        flags = ["-std=c++20", "-O3", "-march=native", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX"]
        ours = [
            f"-I{HERE.parent}",
            f"-I{HERE.parent}/csrc",
            f"-I{INSTALLED}/include",
            *_linking(INSTALLED, "libringfuse.so"),
        ]
        output_of([*self.compiler, *flags, *sources, *ours, *self.libraries, "-o", self.program])

    def version(self):
        return output_of([self.mpirun[0], "--version"], **self.variables).strip().splitlines()[:2]

    def race(self, requests, ranks=2, options=()):
        command = [*self.mpirun, *options, "-np", ranks, self.program, "tcp", *requests]
        return records_of(command, **self.variables)


def _linking(prefix, library):
    return [prefix / "lib" / library, f"-Wl,-rpath,{prefix}/lib"]


def _in_prefix(name, prefix, headers, options=(), **variables):
    if not ((prefix / "bin/mpirun").exists() and (headers / "include/mpi.h").exists()):
        return None
    variables["PATH"] = f"{prefix}/bin:{os.environ['PATH']}"
    compiler = ["c++", "-isystem", headers / "include"]
    return Mpi(
        name, [prefix / "bin/mpirun", *options], compiler, _linking(prefix, "libmpi.so"), variables
    )


def _oneccl(prefix):
    """With Intel MPI. Its worker thread would fight its rank for the core, so the rank works."""
    variables = {"CCL_WORKER_OFFLOAD": "0", "CCL_KVS_IFACE": "lo", "CCL_LOG_LEVEL": "error"}
    variables.update(I_MPI_ROOT=str(prefix), I_MPI_FABRICS="shm", LD_LIBRARY_PATH=f"{prefix}/lib")
    if mpi := _in_prefix("oneccl", prefix, prefix, **variables):
        mpi.compiler.append("-DWITH_ONECCL")
        mpi.libraries += _linking(prefix, "libccl.so.1")
    return mpi


def find_mpis(peers):
    """By name, with None for those that are not installed. All bind a rank to a core."""
    openmpi5, mpich, intel = (peers / name for name in ("openmpi5", "mpich", "intel"))
    return {
        "openmpi": Mpi("openmpi", ["mpirun"], ["mpicxx"], [], {}),
        "openmpi5": _in_prefix("openmpi5", openmpi5, openmpi5, OMPI_MCA_osc="sm"),
        "mpich": _in_prefix("mpich", mpich, mpich, ["-bind-to", "core"]),
        # Intel's runtime has no header, but shares MPICH's ABI.
        "intel": _in_prefix("intel", intel, mpich, I_MPI_ROOT=str(intel), I_MPI_FABRICS="shm"),
        "oneccl": _oneccl(peers / "oneccl"),
    }


def python_job(script, *arguments):
    return records_of(["mpirun", "-np", 2, sys.executable, HERE / script, *arguments])


def horovod_job(prefix, script, *arguments):
    """Its speed depends on where its threads run, so each figure is the better of two ways."""
    program = [prefix / "bin/python", "-W", "ignore", HERE / script, *arguments]
    runs = [
        records_of([prefix / "bin/mpirun", "-bind-to", binding, "-np", 2, *program])
        for binding in ("none", "core")
    ]
    return [min(rivals, key=lambda record: record["horovod"]) for rivals in zip(*runs)]


def can_make_hosts():
    return os.geteuid() == 0 and shutil.which("tc") is not None


@contextlib.contextmanager
def test_hosts(count, *rate):
    try:
        output_of([TESTHOSTS, "up", count, *rate])
        yield
    finally:
        output_of([TESTHOSTS, "down"])


def congestion_controls():
    """The common ones that the kernel has. Open MPI's speed on a fast link depends on them."""
    available = Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text().split()
    return [name for name in ("bbr", "cubic") if name in available]


def use_congestion_control(hosts, name):
    route = f"ip route change 10.77.0.0/24 dev eth0 congctl {name}"
    for host in range(1, hosts + 1):
        output_of([TESTHOSTS, f"host{host}", route])


def on_hosts(ranks_on_hosts, *command, **variables):
    slots = ",".join(f"host{i + 1}:{ranks}" for i, ranks in enumerate(ranks_on_hosts))
    options = ["--mca", "plm_rsh_agent", TESTHOSTS, "-H", slots, "-np", sum(ranks_on_hosts)]
    options += [word for name in ("OMP_NUM_THREADS", *variables) for word in ("-x", name)]
    cores = sorted(os.sched_getaffinity(0))
    if sum(ranks_on_hosts) > len(cores):
        options += CROWDED
    else:
        # Real hosts share no core, and mpirun would bind the first rank of each to the same.
        own_core = (
            f"$(echo {' '.join(map(str, cores))} | cut -d' ' -f$((OMPI_COMM_WORLD_RANK + 1)))"
        )
        options += [*UNBOUND, "sh", "-c", f'exec taskset -c {own_core} "$0" "$@"']
    line = shlex.join(map(str, ["mpirun", *options, *command]))
    return records_of([TESTHOSTS, "host1", line], OMPI_MCA_btl_tcp_if_include="eth0", **variables)
