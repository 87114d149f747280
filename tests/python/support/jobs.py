"""Real jobs for tests. One job runs many functions, since starting one takes a second."""

import contextlib
import functools
import importlib
import inspect
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path

import cloudpickle
import psutil

TESTS = Path(__file__).parents[1]
ROOT, DATA, SCRIPTS = TESTS.parents[1], TESTS / "data", TESTS / "scripts"
RINGFUSE = str(Path(sys.executable).with_name("ringfuse"))
TIMEOUT = 120
INSTALL_SECONDS = 1800
SECONDS_BETWEEN_LOOKS = 5
DIED = "the rank died"
# Selects the tests for a run in another environment.
ELSEWHERE = "-m", "not full or alternate"

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
ON_LOOPBACK = ["--mca", "btl_tcp_if_include", "lo"]
# Otherwise mpirun ends the survivors itself, and would hide a hang.
SPARING_SURVIVORS = [*MPIRUN, *ON_LOOPBACK, "--enable-recovery"]


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HOROVOD_", "RINGFUSE_"))}
    # Other tests run meanwhile, so a thread that spins would keep its own team from a core.
    threads = {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
    return {**inherited, **threads, "RINGFUSE_FAILURE_RECORDS": "0", **variables}


def is_gone(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True


def _is_mpirun_with_no_ranks(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process.name() == "mpirun" and all(is_gone(c.pid) for c in process.children())
    return False


def _finish(process, timeout):
    """Waits for the output. If ranks exit without MPI_Finalize, Open MPI 4.1's mpirun now and then
    deadlocks in PMIx_server_finalize after the last has gone, so that one is killed."""
    idle_looks = 0
    for _ in range(0, timeout, SECONDS_BETWEEN_LOOKS):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=SECONDS_BETWEEN_LOOKS)
        idle_looks = idle_looks + 1 if _is_mpirun_with_no_ranks(process.pid) else 0
        if idle_looks == 3:
            process.kill()
    return process.communicate(timeout=1)


def run(*command, ranks=None, timeout=TIMEOUT, cwd=None, **variables):
    """Runs a command to its end, under `mpirun` if `ranks` is given."""
    launcher = []
    if ranks is not None:
        needs_mpi()
        launcher = [*MPIRUN, *ON_LOOPBACK, "-np", ranks]
    arguments = [str(argument) for argument in (*launcher, *command)]
    with subprocess.Popen(
        arguments,
        env=environment(**variables),
        cwd=cwd,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            stdout, stderr = _finish(process, timeout)
        finally:
            process.terminate()  # Unlike a kill, this lets mpirun end its ranks.
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def needs_root():
    import pytest  # The ranks and the benchmarks do without it.

    if os.geteuid() != 0 or run("unshare", "--net", "--mount", "true").returncode != 0:
        assert not os.environ.get("CI"), "CI must be able to make namespaces"
        pytest.skip("namespaces need root, with CAP_SYS_ADMIN")


def _has_mpi():
    return importlib.import_module("ringfuse").mpi_built()


def needs_mpi():
    if not _has_mpi():
        import pytest

        pytest.skip("this build has no MPI")


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def torchrun():
    """The options of `Job` that have torchrun start it."""
    module = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
    store = ["--master-addr", "127.0.0.1", "--master-port", str(unused_port())]
    return {"launcher": [*module, *store], "size_flag": "--nproc-per-node"}


def succeed(*command, **options):
    finished = run(*command, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def python_with(directory, *requirements, base=sys.executable):
    """The interpreter of a new environment that has those packages, and can run tests."""
    uv, python = shutil.which("uv"), directory / "venv/bin/python"
    succeed(uv, "venv", "--python", base, directory / "venv")
    requirements = "pytest", "psutil", *requirements
    # Compiled now, since a job's first import would otherwise spend its time limit on that.
    install = uv, "pip", "install", "--compile-bytecode", "--python", python
    succeed(*install, *requirements, timeout=INSTALL_SECONDS)
    return python


class Job:
    """Ranks that run the functions that they are sent.

    `hosts` has a letter a rank: ranks with different letters share no memory, and use the network.
    """

    def __init__(self, hosts, init=True, launcher=None, size_flag="-np", **variables):
        if "RINGFUSE_TEST_OTHER_MPI" in os.environ:  # Its mpirun has other flags.
            launcher = launcher or [RINGFUSE, "run", "--mpi"]
        launcher = launcher or (
            [*MPIRUN, *ON_LOOPBACK] if _has_mpi() else [RINGFUSE, "run", "--gloo"]
        )
        self.size = len(hosts)
        self._directory = tempfile.TemporaryDirectory(prefix="ringfuse-")
        address = f"{self._directory.name}/socket"
        command = [*launcher, size_flag, str(self.size), sys.executable, __file__, address, hosts]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(self.size)
            listener.settimeout(1)
            self.process = subprocess.Popen(
                command, env=environment(**variables), stdin=subprocess.DEVNULL
            )
            callers = [self._accept(listener) for _ in hosts]
        introduced = sorted((caller.recv(), caller) for caller in callers)
        self.pids = [pid for (_, pid), _ in introduced]
        self._ranks = [caller for _, caller in introduced]
        if init:
            self.run(lambda rank: __import__("ringfuse").init())

    def _accept(self, listener):
        for _ in range(TIMEOUT):
            with contextlib.suppress(socket.timeout):
                return Connection(listener.accept()[0].detach())
            assert self.process.poll() is None, "the launcher ended before its ranks started"
        self.process.terminate()
        raise AssertionError("the ranks did not start")

    def start(self, function, ranks=None):
        for rank in range(self.size) if ranks is None else ranks:
            self._ranks[rank].send_bytes(cloudpickle.dumps(function))

    def results(self, ranks=None):
        """What `function(rank)` returned on each rank, or DIED."""
        replies = [self._reply(rank) for rank in (range(self.size) if ranks is None else ranks)]
        failures = [value for succeeded, value in replies if not succeeded]
        assert not failures, failures[0]
        return [value for _, value in replies]

    def run(self, function, ranks=None):
        self.start(function, ranks)
        return self.results(ranks)

    def _reply(self, rank):
        if not self._ranks[rank].poll(TIMEOUT):
            self.process.terminate()
            return False, f"rank {rank} hangs"
        try:
            return cloudpickle.loads(self._ranks[rank].recv_bytes())
        except (EOFError, ConnectionResetError):
            return True, DIED

    def close(self):
        """Lets the ranks reach the end of their program, and returns the job's exit status."""
        for rank in self._ranks:
            rank.close()
        try:
            _finish(self.process, TIMEOUT)
            return self.process.returncode
        finally:
            self.process.terminate()
            self._directory.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            self.process.terminate()
        self.close()


def _call_body(module, name, arguments, rank):
    return getattr(importlib.import_module(module), name).__wrapped__(rank, **arguments)


def on_ranks(fixture):
    """Makes `body(rank, ...)` a test that runs on each rank of that fixture's job.

    The ranks import the body's module for themselves, and so get their own kind of Keras.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            job = arguments.pop(fixture)
            job.run(functools.partial(_call_body, body.__module__, body.__name__, arguments))

        rank, *others = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([rank.replace(name=fixture), *others])
        return test

    return decorate


def serve(address, hosts):
    sys.path += map(str, filter(Path.is_dir, TESTS.iterdir()))  # For the modules of the tests.
    names = ("OMPI_COMM_WORLD_RANK", "HOROVOD_RANK", "RANK")
    rank = next(int(os.environ[name]) for name in names if name in os.environ)
    os.environ["RINGFUSE_HOST_ID"] = hosts[rank]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    test = Client(address, "AF_UNIX")
    test.send((rank, os.getpid()))
    while True:
        try:
            function = cloudpickle.loads(test.recv_bytes())
        except EOFError:
            return
        try:
            reply = True, function(rank)
        except SystemExit:
            test.close()
            raise
        except BaseException:
            reply = False, f"on rank {rank}: {traceback.format_exc()}"
        test.send_bytes(cloudpickle.dumps(reply))


if __name__ == "__main__":
    serve(*sys.argv[1:])
