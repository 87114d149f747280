"""One attempt at a job: its hosts start, fetch, train, and store what they have made."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..._job_store.errors import PlatformFault
from ..._job_store.records import Record
from ..._job_store.request import OUTPUT_FOLDERS
from ..._launch.calls import ChannelLost
from ..._storage.disk import FileChanged
from ..._storage.store import PENDING, Store, is_local, join
from .. import _archives, _channels
from .._code import code_uri, gather_code
from .._host.folder import real_path
from .._strategies import Cluster, Host, Process, choose_strategy
from .checkpoints import Checkpoints
from .host_access import HostAccess
from .log import Log
from .name_claim import NameClaim
from .outputs import store_outputs
from .owners import Owners
from .pool import HostPool
from .training import Training

# Of a script's failure, so that the reason still says where files are.
_LONGEST_BESIDE_A_FAULT = 400


class Attempt:
    def __init__(self, record: Record, claim: NameClaim, log: Log, grace_seconds: float) -> None:
        self._record, self._claim, self._log = record, claim, log
        self._request = request = record.request()
        self._synced = request.synced_folders()
        machines = record.machines() or ["localhost"] * len(request.hosts)
        machine_of = {f"algo-{number}": name for number, name in enumerate(machines, 1)}
        self.pool = HostPool(machine_of, grace_seconds, log, self)
        self._owners = {
            name: Owners(request.hosts, partial(self._warn_of_clash, name)) for name in self._synced
        }
        self._readable: set[str] = set()
        self._checkpoints: Checkpoints | None = None
        self.has_stored_outputs = False

    # What the pool needs.

    def access_for(self, host: str, is_on_this_machine: bool) -> HostAccess:
        def claim(folder: str, names: list[str]) -> list[str]:
            self._claim.ensure()
            return self._owners[folder].claim(host, names)

        # Checkpoints reach their plain names only by the supervisor's hand.
        writable = [
            join(each.uri, PENDING) if name == "checkpoints" else each.uri
            for name, each in self._synced.items()
        ]
        writable += map(
            self._request.output_uri, () if self._request.compresses else OUTPUT_FOLDERS
        )

        def fail(text: str) -> None:
            self.pool.fail(ValueError(text))

        return HostAccess(is_on_this_machine, self._readable, writable, claim, fail)

    def on_cut_short(self, by_the_stop: bool) -> None:
        if self._checkpoints:
            self._checkpoints.snapshots.cut(by_the_stop)

    def on_failure(self) -> None:
        if self._checkpoints:
            self._checkpoints.snapshots.freeze()

    # The phases.

    def prepare(self) -> Training:
        request, record, pool = self._request, self._record, self.pool
        if not (archive := record.folder / "code.tar").exists():
            if not is_local(code_uri(request) or "/"):
                gather_code(request, record.code, record.folder.parent)
            members = _archives.members(record.code, _archives.names_in(record.code))
            Store().write(str(archive), itertools.chain(members, [_archives.END]))
        self._readable.add(str(archive))
        pool.await_hosts()
        given, job = (request.body, str(request.folder)), str(record.folder)
        arrivals = pool.on_all(
            lambda name, host: host.arrive(
                given, name, job, pool.neighbours_of(name), not pool.is_local(name)
            )
        )
        self._hosts = {name: Host(*fields) for name, (fields, _) in arrivals.items()}
        self._addresses = [address for _, own in arrivals.values() for address in own]
        self._make_namespaces()
        self._download()
        return Training(pool, self._checkpoints.snapshots if self._checkpoints else None, self._log)

    def plan(self) -> None:
        taking_part, settings = self._request.distribution_hosts, self._request.settings
        strategy = choose_strategy(settings, len(taking_part), self._record.code)
        self._launch = strategy(Cluster([self._hosts[name] for name in taking_part], settings))

    def train(self, training: Training) -> tuple[str | None, Exception | None]:
        """Why the script failed, or else what failed around it."""
        hosts, taking_part = self._hosts, self._request.distribution_hosts
        is_loopback = all(host.address.startswith("127.") for host in hosts.values())
        ports = [port for host in hosts.values() for port in host.ports if is_loopback]
        self.pool.on_all(lambda _, host: host.start(self._addresses, ports))
        if self._checkpoints:
            self._checkpoints.start()
        leader = self._launch.processes[0].host
        shared = {"MASTER_ADDR": leader.address, "MASTER_PORT": str(leader.ports[-1])}
        bystanders = [Process(host) for name, host in hosts.items() if name not in taking_part]
        try:
            failure = training.run(self._launch, bystanders, shared)
        except (PlatformFault, OSError, ValueError) as fault:
            return None, fault
        if failure is None:
            return None, None
        own = self.pool.on_each(lambda _, host: host.failure_text())
        return own.get(failure.host) or next(filter(None, own.values()), failure.text), None

    def conclude(self, failure: str | None, fault: Exception | None) -> str | None:
        """However training ended, what it wrote is stored. Returns why the job failed, if so."""
        problems: list[str] = []
        synced: dict[str, list[str]] = {name: [] for name in self.pool.names}
        outputs: dict[str, list[str]] = {}

        def store_all_outputs() -> None:
            job = self._record.folder
            outputs.update(store_outputs(self._request, self.pool, self._claim, job, self._log))
            self.has_stored_outputs = bool(outputs)

        marker = failure or (str(fault) if fault else None)
        steps: list[Callable[[], None]] = [
            partial(self._settle_names, marker),
            partial(self._store_checkpoints, synced),
            partial(self._store_logs, synced),
            store_all_outputs,
        ]
        for step in steps:
            try:
                step()
            except (OSError, ImportError, FileChanged, ValueError) as error:
                problems.insert(0, str(error))
        if problems:
            unstored = f"Not all was stored{self.where_files_are()}: {'; '.join(problems)}"
            self._log.say(unstored)
            return (
                f"AlgorithmError: {failure[:_LONGEST_BESIDE_A_FAULT]}\n{unstored}"
                if failure
                else f"InternalServerError: {unstored}"
            )
        if isinstance(fault, PlatformFault):  # A retry replaces what is stored, so all stays here.
            raise PlatformFault(f"{fault}{self.where_files_are()}")
        if len(outputs) < len(self.pool.names):
            raise ChannelLost
        self.pool.on_each(lambda name, host: host.tidy(outputs[name], synced[name]))
        if fault is not None:
            raise fault
        return failure and f"AlgorithmError: {failure}"

    def where_files_are(self) -> str:
        return f" (each host's files are in {self._record.folder}/hosts)"

    def _make_namespaces(self) -> None:
        addresses = {name: host.address for name, host in self._hosts.items()}
        denials = self.pool.on_all(lambda _, host: host.make_namespace(addresses))
        if denied := [name for name, why in denials.items() if why]:
            self._log.say(
                f"Warning: no mount namespace on {', '.join(denied)} ({denials[denied[0]]}). Paths "
                f"under /opt/ml in the request now lead to {self._record.folder}/hosts/HOST/ml, "
                "but those in the script do not, and names such as algo-1 do not resolve"
            )

    def _download(self) -> None:
        inputs = {
            channel["ChannelName"]: _channels.files_of(channel, Store())
            for channel in self._request.channels
            if "S3DataSource" in channel["DataSource"]
        }
        restored = {}
        if synced := self._synced.get("checkpoints"):
            owners = self._owners["checkpoints"]
            self._checkpoints = Checkpoints(synced.uri, self.pool, owners, self._log)
            restored = self._checkpoints.stored_files()
        self._readable.update(uri for each in (restored, *inputs.values()) for uri in each.values())
        self.pool.on_all(lambda _, host: host.download(inputs, restored))

    def _settle_names(self, failure: str | None) -> None:
        for name, folders in self.pool.on_each(lambda _, host: host.finish(failure)).items():
            for folder, names in folders.items():
                self._owners[folder].claim(name, names)

    def _store_checkpoints(self, whole: dict[str, list[str]]) -> None:
        for host, names in (self._checkpoints.finish() if self._checkpoints else {}).items():
            if not names:
                whole[host].append("checkpoints")
            elif others := sorted(set(names) - self._owners["checkpoints"].contested):
                more = f" and {len(others) - 1} more" if others[1:] else ""
                self._log.say(
                    f"Warning: {others[0]}{more} may not be whole, and so did not reach the "
                    f"store. {host} has them in {self._path_on(host, 'checkpoints')}"
                )

    def _store_logs(self, whole: dict[str, list[str]]) -> None:
        contested = {name: sorted(owners.contested) for name, owners in self._owners.items()}
        for name, folders in self.pool.on_each(lambda _, host: host.store_logs(contested)).items():
            whole[name] += [each for each in folders if name not in self._owners[each].losers]

    def _warn_of_clash(self, folder: str, host: str, name: str, owner: str) -> None:
        self._log.say(
            f"Warning: {owner} also wrote {name}, and its file is stored. {host} keeps its own, "
            f"and any other such file, in {self._path_on(host, folder)}"
        )

    def _path_on(self, host: str, folder: str) -> Path:
        return real_path(self._record.folder, host, self._synced[folder].path)
