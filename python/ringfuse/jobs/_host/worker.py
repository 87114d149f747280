"""What a host's agent does for a training job: its data, its script's setting, and its outputs."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from ..._base.port_guard import guard_variables
from ..._base.threads import in_thread
from ..._job_store.errors import CROSSING_ERRORS
from ..._job_store.request import OUTPUT_FOLDERS, Request
from ..._launch.addresses import family_of, interface_with, own_addresses
from ..._launch.calls import Calls, ChannelLost, Proxy
from ..._launch.channel import Channel
from ..._storage.disk import Disk, FileChanged, PlainStamp
from ..._storage.mirror import upload, upload_versions
from ..._storage.store import Store, in_parallel, is_local
from .. import _archives, _channels
from .._code import entry_command, pip_arguments, program_of
from .._machines import visible_gpus
from . import packages, rank
from .bursts import BurstWatcher, Contents
from .deaths import Death, Deaths
from .folder import HostFolder
from .log_folders import LogFolders
from .script_mode import ScriptMode

_PORTS = 8
# A process that is no rank of an MPI job must not take the agent's spawner for its own.
_OF_THE_LAUNCHER = ("OMPI_COMM_WORLD_", "PMIX_", "PMI_", "SLURM_STEP_NUM_TASKS")


def serve(channel: Channel) -> Calls:
    calls = Calls(channel, None, CROSSING_ERRORS)
    is_tcp = channel.link.family != socket.AF_UNIX
    calls.target = HostWorker(
        channel.link.getsockname()[0] if is_tcp else "127.0.0.1", Proxy(calls)
    )
    return calls


class HostWorker:
    """The supervisor calls the public methods, in this order."""

    def __init__(self, address: str, supervisor: Proxy) -> None:
        self._address, self._supervisor = address, supervisor
        self._finishing = threading.Event()
        self._sampling: list[threading.Thread] = []
        self._watcher: BurstWatcher | None = None
        self._contents: Contents | None = None
        self._deaths = Deaths()

    def arrive(
        self,
        request: tuple[dict[str, Any], str],
        name: str,
        job: str,
        neighbours: list[str],
        is_remote: bool,
    ) -> tuple[tuple[Any, ...], list[str]]:
        """Returns the fields of its `Host`, and all its addresses."""
        self._request = Request(request[0], Path(request[1]))
        self._name, self._is_remote = name, is_remote
        self._folder = folder = HostFolder(Path(job), name)
        if folder.earlier:
            print(f"What an earlier attempt left here is in {folder.earlier}")
        self._environment = folder.path.with_name(neighbours[0]) / "environment"
        self._store = Store(cast(Disk, self._supervisor) if is_remote else None)
        archive = folder.path / "code.tar"
        self._fetch({archive.name: f"{job}/{archive.name}"}, folder.path)
        _archives.unpack(archive, folder.base / "code")
        archive.unlink()

        self._pip_arguments = pip_arguments(folder.base / "code")
        self._python = (
            str(self._environment / "bin/python") if self._pip_arguments else sys.executable
        )
        self._gpus = _share(visible_gpus(), neighbours.index(name), len(neighbours))
        self._cpus = max(1, len(os.sched_getaffinity(0)) // len(neighbours))
        family = family_of(self._address)
        self._reserved = [
            socket.create_server((self._address, 0), family=family) for _ in range(_PORTS)
        ]
        ports = tuple(held.getsockname()[1] for held in self._reserved)
        return (name, self._address, ports, len(self._gpus), self._python), own_addresses()

    def make_namespace(self, addresses: Mapping[str, str]) -> str:
        """Returns why that was denied, if it was."""
        with_view = any(map(self._shows_originals, self._request.channels_on(self._name)))
        self._denial = self._folder.make_namespace(addresses, with_view)
        interface = interface_with(self._address)
        self._mode = ScriptMode(
            self._request, self._name, self._folder.root, interface, self._cpus, len(self._gpus)
        )
        self.write_config(self._request.body)
        return self._denial

    def write_config(self, body: dict[str, Any]) -> None:
        self._request.body.update(body)
        for name, content in self._mode.config_files().items():
            part = self._folder.path / name
            part.write_text(json.dumps(content))
            part.replace(self._folder.base / "input/config" / name)

    def download(self, inputs: dict[str, dict[str, str]], checkpoints: dict[str, str]) -> None:
        """Each has the URIs of its files, by their names."""
        for channel in self._request.channels_on(self._name):
            self._provide(channel, inputs.get(channel["ChannelName"], {}))
        synced = self._request.synced_folders()
        if resumed := synced.pop("checkpoints", None):
            self._fetch(checkpoints, folder := self._folder.real(resumed.path), keep_modes=True)
            in_thread(self._load_client, resumed.uri)
            self._watcher = BurstWatcher(folder, checkpoints, self._folder.real)
        folders = {name: (self._folder.real(path), uri) for name, (path, uri) in synced.items()}
        self._logs = LogFolders(self._store, folders, self._supervisor.claim)
        if self._pip_arguments and self._environment.parent == self._folder.path:
            packages.install(self._environment, self._pip_arguments, self._folder.base / "code")

    def start(self, peers: list[str], loopback_ports: list[int]) -> None:
        """The script's ports will take calls only from `peers`."""
        for held in self._reserved:
            held.close()
        self._guard = peers, loopback_ports
        self._logs.start()
        base = str(self._folder.base)
        for spec in self._mode.profiler_variables(base, self._folder.real).values():
            self._sampling.append(in_thread(self._sample, spec))

    def spec(
        self, command: list[str] | None, shared: dict[str, str], own: dict[str, str], is_rank: bool
    ) -> tuple[list[str], dict[str, Any]]:
        """A process's command, by default the script's, and how the agent is to start it."""
        command, code = command or self._script(), f"{self._mode.root}/code"
        given = {**os.environ, **self._request.environment}
        variables = {
            **shared,
            **self._mode.variables(),
            "RINGFUSE_HOST_ID": self._name,
            "RINGFUSE_IN_TRAINING_JOB": "1",
            "GLOO_SOCKET_IFNAME": given.get("GLOO_SOCKET_IFNAME", self._mode.interface),
            **({"CUDA_VISIBLE_DEVICES": ",".join(self._gpus)} if self._gpus else {}),
            **self._request.environment,
            "PATH": _search_path(
                *map(os.path.dirname, (self._python, sys.executable)), given.get("PATH")
            ),
            "PYTHONPATH": _search_path(code, given.get("PYTHONPATH")),
            **own,
        }
        variables |= guard_variables({**given, **variables}, *self._guard)
        return command, {
            "command": self._mode.relocate(self._as_rank(command) if is_rank else command),
            "variables": self._mode.relocate(variables),
            "unset": () if is_rank else _OF_THE_LAUNCHER,
            "directory": code,
            "namespaces": self._folder.namespaces,
        }

    def look_at_checkpoints(self) -> tuple[tuple[Any, ...], tuple[Any, ...] | None]:
        """A `Look`, and the `Contents` if they have changed."""
        assert self._watcher is not None
        deaths: dict[int, Death] = {}

        def died() -> dict[int, Death]:
            deaths.update(self._deaths.look())
            return deaths

        look, authors = self._watcher.look(died), self._watcher.authors
        if any(d.is_crash and (d.is_script or pid in authors) for pid, d in deaths.items()):
            look = look._replace(was_cut=True)
        earlier, self._contents = self._contents, self._watcher.contents()
        return tuple(look), None if self._contents == earlier else tuple(self._contents)

    def sizes_show_progress(self, names: list[str]) -> bool:
        assert self._watcher is not None
        with contextlib.suppress(OSError):
            return all(map(self._watcher.size_shows_progress, names))
        return False

    def stage(self, files: dict[str, PlainStamp], uri: str, copies_first: bool) -> None:
        assert self._watcher is not None
        paths = self._watcher.paths
        if removed := files.keys() - paths.keys():
            raise FileChanged(f"{min(removed)} has been removed")
        versions = {name: (Path(paths[name]), stamp) for name, stamp in files.items()}
        upload_versions(self._store, versions, uri, self._folder.path if copies_first else None)

    def failure_text(self) -> str:
        """What the script wrote to output/failure."""
        with (
            contextlib.suppress(OSError),
            (self._folder.base / "output/failure").open(errors="replace") as file,
        ):
            return file.read(1024)
        return ""

    def finish(self, failure: str | None) -> dict[str, list[str]]:
        """Marks the outcome. Returns the names in each folder of logs."""
        base = self._folder.base
        marker = base / ("output/success" if failure is None else "output/failure")
        with contextlib.suppress(OSError), marker.open("x") as file:
            file.write(failure or "")
        self._finishing.set()
        for thread in self._sampling:
            thread.join()
        for folder in base.iterdir():
            if folder.name != "input":
                _archives.make_links_relative(folder, base, self._mode.root)
        return self._logs.stop()

    def store_logs(self, contested: dict[str, list[str]]) -> list[str]:
        return self._logs.store(contested)

    def names_in(self, folder: str) -> dict[str, bool]:
        return _archives.names_in(self._folder.base / folder)

    def pack(self, folder: str, names: list[str]) -> Iterator[bytes]:
        return _archives.members(self._folder.base / folder, names)

    def common_mode(self, folder: str, names: list[str]) -> int:
        return _archives.common_mode(self._folder.base / folder, names)

    def upload(self, folder: str, names: list[str], uri: str) -> None:
        root = self._folder.base / folder

        def send(name: str) -> None:
            if (path := root / name).is_file():
                upload(self._store, path, name, uri)
            elif path.is_symlink() and path.is_dir() and path.resolve() not in path.parents:
                for inner in Disk().find(str(path)):  # A store has no links.
                    upload(self._store, path / inner, f"{name}/{inner}", uri)

        in_parallel(send, names)

    def tidy(self, outputs: list[str], synced: list[str]) -> None:
        """Removes the inputs, and those folders, which the store has whole."""
        base = self._folder.base.resolve()
        paths = {name: base / name for name in OUTPUT_FOLDERS.values()}
        for name, (path, _) in self._request.synced_folders().items():
            paths[name] = self._folder.real(path).resolve()
        # One folder may lie within another, or behind a link to the user's own files.
        kept = [path for name, path in paths.items() if name not in (*outputs, *synced)]
        self._folder.remove_copies(
            path
            for path in paths.values()
            if path.is_relative_to(base)
            and not any(path.is_relative_to(it) or it.is_relative_to(path) for it in kept)
        )

    def _fetch(self, files: dict[str, str], folder: Path, keep_modes: bool = False) -> None:
        fetcher = self._store if self._is_remote else self._supervisor
        fetcher.download(files, str(folder), keep_modes)

    def _load_client(self, uri: str) -> None:
        """S3's takes a second, in which a script may overwrite its first checkpoint."""
        with contextlib.suppress(OSError, ImportError):
            if not is_local(uri):
                self._store.exists(uri)

    def _script(self) -> list[str]:
        if program := program_of(self._request):
            command = entry_command(self._folder.base / "code", program, self._python)
            return command + self._mode.arguments()
        algorithm = self._request.algorithm
        return [*algorithm["ContainerEntrypoint"], *algorithm.get("ContainerArguments", [])]

    def _as_rank(self, command: list[str]) -> list[str]:
        program, *words = command
        is_script = words and (words[0] == "-m" or words[0].endswith(".py"))
        return (
            [program, rank.__file__, *words] if is_script and program == self._python else command
        )

    def _shows_originals(self, channel: dict[str, Any]) -> bool:
        """Whether the script is to read the user's own files, and not change them."""
        if mounted := channel["DataSource"].get("FileSystemDataSource"):
            return bool(mounted.get("FileSystemAccessMode") == "ro")
        return self._request.mode_of(channel) == "FastFile" and not self._is_remote

    def _provide(self, channel: dict[str, Any], files: dict[str, str]) -> None:
        folder = self._folder.base / "input/data" / channel["ChannelName"]
        if mounted := channel["DataSource"].get("FileSystemDataSource"):
            return self._mount(mounted["DirectoryPath"], folder, self._shows_originals(channel))
        hosts = self._request.hosts_of(channel)
        place = hosts.index(self._name), len(hosts)
        can_link = not self._denial and all(map(is_local, files.values()))
        if self._request.mode_of(channel) == "Pipe":
            pipes = _channels.Pipes(channel, files, self._store, folder)
            in_thread(self._or_fail_the_job, lambda: pipes.feed(*place), f"the pipe {folder.name}")
        elif self._shows_originals(channel) and can_link:
            share = _channels.share_of(channel, files, *place)
            _channels.link(share, folder, self._folder.read_only_view)
        else:
            self._fetch(_channels.share_of(channel, files, *place), folder)

    def _mount(self, path: str, folder: Path, is_read_only: bool) -> None:
        if not os.path.isdir(path):
            raise ValueError(f"the DirectoryPath of the channel {folder.name}, {path}, is missing")
        if is_read_only and self._denial:
            raise ValueError(
                f"the channel {folder.name} cannot be made read-only, since {self._name} has no "
                f"mount namespace ({self._denial}). Give its folder as an S3Uri, for a copy"
            )
        view = self._folder.read_only_view
        folder.symlink_to(f"{view}{os.path.realpath(path)}" if is_read_only else path)

    def _or_fail_the_job(self, work: Callable[[], None], what: str) -> None:
        try:
            work()
        except Exception as error:
            if not self._finishing.is_set():
                with contextlib.suppress(ChannelLost):
                    self._supervisor.fail(f"{what} on {self._name} failed: {error}")

    def _sample(self, text: str) -> None:
        from ...profiler._config import LaunchSpec  # Here, since these load NumPy.
        from ...profiler._record.sampler import sample

        spec = LaunchSpec(text)
        sample(spec, Path(spec.run), self._name, self._finishing.wait, self._gpus)


def _share(gpus: list[str], index: int, hosts: int) -> list[str]:
    """Logical hosts divide the GPUs, unless there are too few."""
    each = len(gpus) // hosts
    return (
        gpus[index * each : (index + 1) * each] if each else gpus[index % max(1, len(gpus)) :][:1]
    )


def _search_path(*folders: str | None) -> str:
    return os.pathsep.join(dict.fromkeys(filter(None, folders)))
