"""Looks after one host of a job: its base directory, its data, and its synced folders.

The launcher starts one for each host, which then does what the supervisor asks.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from .._launch.agent import in_thread
from .._storage.mirror import Mirror
from .._storage.store import Disk, Store, chunks_of, in_parallel, is_local, join
from . import _archives, _channels, _enter, _packages
from ._code import entry_command, pip_arguments, program_of
from ._link import LinkLost, Proxy, call_supervisor, serve
from ._machines import interface_with, visible_gpus
from ._request import ML_ROOT, OUTPUT_FOLDERS, Request
from ._script_mode import FOLDERS, ScriptMode
from ._strategies import Host

_PORTS = 8
_SECONDS_BETWEEN_SYNCS = 0.5
_LARGEST_SHARE = 0.01  # Of a core, for looking through a folder that has grown large.


class Steward:
    def __init__(self, address: str) -> None:
        self._address = address
        self._reserved: list[socket.socket] = []
        self._holder: subprocess.Popen[str] | None = None
        self._mirrors: dict[str, Mirror] = {}
        self._syncing: list[threading.Thread] = []
        self._finishing = threading.Event()

    def arrive(
        self, request: Request, name: str, job: Path, neighbours: list[str], is_remote: bool
    ) -> Host:
        """`neighbours` are the hosts on this machine, this one among them."""
        self._request, self._name, self._job, self._is_remote = request, name, job, is_remote
        self._folder = job / "hosts" / name
        self._base = self._folder / "ml"
        self._environment = job / "hosts" / neighbours[0] / "environment"
        self._store = self._fetcher = Store()
        if is_remote:
            self._store = self._fetcher = Store(cast(Disk, self._supervisors("disk")))
        else:  # Loading an S3 client takes most of a second, and the supervisor has one.
            self._fetcher = cast(Store, self._supervisors("store"))

        shutil.rmtree(self._folder, ignore_errors=True)
        job.mkdir(0o700, parents=True, exist_ok=True)
        for folder in FOLDERS:
            (self._base / folder).mkdir(parents=True, exist_ok=True)
        archive = self._folder / "code.tar"
        self._store.download({archive.name: str(job / archive.name)}, self._folder)
        _archives.unpack(archive, self._base / "code")
        archive.unlink()

        self._pip_arguments = pip_arguments(self._base / "code")
        self._python = (
            str(self._environment / "bin/python") if self._pip_arguments else sys.executable
        )
        self._gpus = _share(visible_gpus(), neighbours.index(name), len(neighbours))
        self._cpus = max(1, len(os.sched_getaffinity(0)) // len(neighbours))
        self._reserved = [socket.create_server((self._address, 0)) for _ in range(_PORTS)]
        ports = tuple(held.getsockname()[1] for held in self._reserved)
        return Host(name, self._address, ports, len(self._gpus), self._python)

    def make_namespace(self, addresses: Mapping[str, str]) -> str:
        """Returns why that was denied, if it was."""
        hosts_file = self._folder / "hosts"
        names = "".join(f"{address} {name}\n" for name, address in addresses.items())
        hosts_file.write_bytes(Path("/etc/hosts").read_bytes() + f"\n{names}".encode())
        holder = subprocess.Popen(
            [sys.executable, "-IS", _enter.__file__, self._base, hosts_file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert holder.stdout is not None
        answer = holder.stdout.readline()
        self._holder = holder if answer == "\n" else None
        root = ML_ROOT if self._holder else str(self._base)
        interface = interface_with(self._address)
        self._mode = ScriptMode(
            self._request, self._name, root, interface, self._cpus, len(self._gpus)
        )
        self.write_config(self._request.body)
        return "" if self._holder else answer.strip() or "its helper ended"

    def write_config(self, body: dict[str, Any]) -> None:
        self._request.body.update(body)
        for name, content in self._mode.config_files().items():
            Store().write(str(self._base / "input/config" / name), [json.dumps(content).encode()])

    def download(self) -> None:
        for channel in self._request.channels_on(self._name):
            self._provide(channel)
        for name, (path, uri, holds_checkpoints) in self._request.synced_folders().items():
            self._mirrors[name] = Mirror(self._store, self._real(path), uri, holds_checkpoints)
            self._mirrors[name].restore(self._fetcher)
        if self._pip_arguments and self._environment.parent == self._folder:
            _packages.install(self._environment, self._pip_arguments, self._base / "code")

    def start(self) -> tuple[list[str], int, str, dict[str, str]]:
        """The script's command, and the namespace, directory and variables of every process."""
        for held in self._reserved:
            held.close()
        self._syncing = [in_thread(self._keep_synced, mirror) for mirror in self._mirrors.values()]
        for orders in self._mode.profiler_variables(str(self._base), self._real).values():
            self._syncing.append(in_thread(self._sample, orders))
        algorithm, code = self._request.algorithm, f"{self._mode.root}/code"
        if program := program_of(self._request):
            command = entry_command(self._base / "code", program, self._python)
            command += self._mode.arguments()
        else:
            command = algorithm["ContainerEntrypoint"] + algorithm.get("ContainerArguments", [])
        given = {**os.environ, **self._request.environment}
        variables = {
            **self._mode.variables(),
            "RINGFUSE_HOST_ID": self._name,
            "GLOO_SOCKET_IFNAME": given.get("GLOO_SOCKET_IFNAME", self._mode.interface),
            **({"CUDA_VISIBLE_DEVICES": ",".join(self._gpus)} if self._gpus else {}),
            **self._request.environment,
            "PATH": _search_path(
                *map(os.path.dirname, (self._python, sys.executable)), given.get("PATH")
            ),
            "PYTHONPATH": _search_path(code, given.get("PYTHONPATH")),
        }
        return command, self._holder.pid if self._holder else 0, code, variables

    def relocate(self, value: Any) -> Any:
        return self._mode.relocate(value)

    def failure_text(self) -> str:
        """What the script wrote to output/failure."""
        with (
            contextlib.suppress(OSError),
            (self._base / "output/failure").open(errors="replace") as file,
        ):
            return file.read(1024)
        return ""

    def finish(self, failure: str | None) -> None:
        """Marks the outcome, and stores the synced folders for the last time."""
        marker = self._base / ("output/success" if failure is None else "output/failure")
        with contextlib.suppress(OSError), marker.open("x") as file:
            file.write(failure or "")
        self._finishing.set()
        for thread in self._syncing:
            thread.join()
        for folder in self._base.iterdir():
            if folder.name != "input":
                _archives.make_links_relative(folder, self._base, self._mode.root)
        in_parallel(self._sync_for_the_last_time, list(self._mirrors))

    def _sync_for_the_last_time(self, name: str) -> None:
        try:
            self._mirrors[name].sync(final=True)
        except OSError as error:
            if name not in ("debug", "profiler"):  # These never fail a job.
                raise
            print(f"Warning: {error}. The files stay in {self._mirrors.pop(name).folder}")

    def names_in(self, folder: str) -> dict[str, bool]:
        return _archives.names_in(self._base / folder)

    def pack(self, folder: str, names: list[str]) -> Iterator[bytes]:
        return _archives.members(self._base / folder, names)

    def upload(self, folder: str, names: list[str], uri: str) -> None:
        def send(name: str) -> None:
            if (path := self._base / folder / name).is_file():
                self._store.write(join(uri, name), chunks_of(path))
            elif path.is_symlink() and path.is_dir() and path.resolve() not in path.parents:
                for inner in Disk().find(str(path)):  # A store has no links.
                    self._store.write(join(uri, name, inner), chunks_of(path / inner))

        in_parallel(send, names)

    def tidy(self, stored: list[str]) -> None:
        """Removes only what the store has too, and the packages."""
        base = self._base.resolve()
        # A synced folder may lie behind a link to the user's own files, or hold unstored outputs.
        unstored = [base / name for name in OUTPUT_FOLDERS.values() if name not in stored]
        synced = [
            folder
            for folder in (mirror.folder.resolve() for mirror in self._mirrors.values())
            if folder.is_relative_to(base)
            and not any(folder.is_relative_to(it) or it.is_relative_to(folder) for it in unstored)
        ]
        copies = [self._base / name for name in (*stored, "input/data")]
        for path in (*copies, *synced, self._folder / "environment"):
            shutil.rmtree(path, ignore_errors=True)

    @staticmethod
    def _supervisors(what: str) -> Proxy:
        return Proxy(call_supervisor(what), "the supervisor")

    def _real(self, path: str) -> Path:
        plain = Path(os.path.normpath(path))
        return self._base / plain.relative_to(ML_ROOT) if plain.is_relative_to(ML_ROOT) else plain

    def _provide(self, channel: dict[str, Any]) -> None:
        folder = self._base / "input/data" / channel["ChannelName"]
        if mounted := channel["DataSource"].get("FileSystemDataSource"):
            if not os.path.isdir(path := mounted["DirectoryPath"]):
                raise ValueError(
                    f"the DirectoryPath of the channel {folder.name}, {path}, is missing"
                )
            folder.symlink_to(path)
            return
        hosts, mode = self._request.hosts_of(channel), self._request.mode_of(channel)
        files, place = (
            _channels.files_of(channel, self._fetcher),
            (hosts.index(self._name), len(hosts)),
        )
        if mode == "Pipe":
            pipes = _channels.Pipes(channel, files, self._store, folder)
            in_thread(self._or_fail_the_job, lambda: pipes.feed(*place), f"the pipe {folder.name}")
        elif mode == "FastFile" and not self._is_remote and all(map(is_local, files.values())):
            _channels.link(_channels.share_of(channel, files, *place), folder)
        else:
            self._fetcher.download(_channels.share_of(channel, files, *place), folder)

    def _or_fail_the_job(self, work: Callable[[], None], what: str) -> None:
        try:
            work()
        except Exception as error:
            if not self._finishing.is_set():
                call_supervisor("broken", f"{what} on {self._name} failed: {error}").close()

    def _sample(self, text: str) -> None:
        from ..profiler._config import Orders  # Here, since these load NumPy.
        from ..profiler._sampler import sample

        orders = Orders(text)
        sample(orders, Path(orders.run), self._name, self._finishing.wait, self._gpus)

    def _keep_synced(self, mirror: Mirror) -> None:
        failing, cost = False, 0.0
        while not self._finishing.wait(max(_SECONDS_BETWEEN_SYNCS, cost / _LARGEST_SHARE)):
            used = time.thread_time()
            try:
                mirror.sync()
                failing = False
            except (OSError, LinkLost) as error:
                if not failing:
                    print(f"Warning: {error}. Training goes on, and this will be tried again.")
                failing = True
            cost = time.thread_time() - used


def _share(gpus: list[str], index: int, hosts: int) -> list[str]:
    """Logical hosts divide the GPUs, unless there are too few."""
    each = len(gpus) // hosts
    return (
        gpus[index * each : (index + 1) * each] if each else gpus[index % max(1, len(gpus)) :][:1]
    )


def _search_path(*folders: str | None) -> str:
    return os.pathsep.join(dict.fromkeys(filter(None, folders)))


def main() -> None:
    rank = os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    connection = call_supervisor("steward", int(rank))
    with socket.socket(fileno=os.dup(connection.fileno())) as link:
        address = link.getsockname()[0]
    serve(connection, Steward(address))


if __name__ == "__main__":
    main()
