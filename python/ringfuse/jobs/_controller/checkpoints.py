"""Stores each burst of writes to the hosts' checkpoint folders, whole or not at all."""

from __future__ import annotations

import contextlib
import threading

from ..._base.threads import in_thread
from ..._launch.calls import ChannelLost
from ..._storage import transaction
from ..._storage.disk import FileChanged, PlainStamp
from ..._storage.store import Store, join
from .._shapes import StoredFile, supersedes
from .log import Log
from .owners import Owners
from .pool import HostPool
from .snapshots import Snapshot, Snapshots

_SECONDS_BETWEEN_TRIES = 1.0


class Checkpoints:
    def __init__(self, uri: str, pool: HostPool, owners: Owners, log: Log) -> None:
        self._uri, self._pool, self._log = uri, pool, log
        self._store = Store()
        transaction.recover(self._store, uri)
        self._stored = {name: StoredFile(each.size) for name, each in self._store.find(uri).items()}
        self._generation = 0
        self._unapplied: tuple[str, set[str]] | None = None  # A commit that the store cut short.
        self._is_outrun = False  # The script has replaced a burst before its upload ended.
        self._has_news, self._is_over = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []
        self.snapshots = Snapshots(pool, owners, log, lambda: self._stored, self._has_news.set)

    def stored_files(self) -> dict[str, str]:
        return {name: join(self._uri, name) for name in self._stored}

    def start(self) -> None:
        looking = in_thread(self.snapshots.keep_looking, self._is_over)
        self._threads = [looking, in_thread(self._keep_storing)]

    def finish(self) -> dict[str, list[str]]:
        """Once all processes have ended. Returns each host's files that the store lacks."""
        self._is_over.set()
        self._has_news.set()
        for thread in self._threads:
            thread.join()
        with contextlib.suppress(ChannelLost):
            self.snapshots.look(is_final=True)
        with contextlib.suppress(ChannelLost, FileChanged):
            self._store_snapshot()
        unstored = {host: list(each.held) for host, each in self.snapshots.contents.items()}
        for file in self.snapshots.closed_files(with_background=True):
            if not file.is_in(self._stored):
                unstored[file.host].append(file.name)
        return unstored

    def _keep_storing(self) -> None:
        is_failing = False
        while self._has_news.wait() and not self._is_over.is_set():
            self._has_news.clear()
            try:
                with contextlib.suppress(ChannelLost, FileChanged):  # A later burst replaces it.
                    self._store_snapshot()
                is_failing = False
            except (OSError, ImportError) as error:
                if not is_failing:
                    self._log.say(
                        f"Warning: {error}. Training goes on, and this will be tried again"
                    )
                is_failing = True
                self._is_over.wait(_SECONDS_BETWEEN_TRIES)
                self._has_news.set()
            if self._is_over.is_set():
                return

    def _store_snapshot(self) -> None:
        self._apply()
        if (snapshot := self.snapshots.latest) is None:
            return
        shares: dict[str, dict[str, PlainStamp]] = {host: {} for host in self._pool.names}
        new = {}
        for host, name, stamp in (file for file in snapshot.files if not file.is_in(self._stored)):
            shares[host][name] = stamp
            new[name] = StoredFile(stamp[0], self._generation + 1, host, stamp)
        if not all(map(transaction.is_plain_name, new)):
            raise PermissionError("a host has named a checkpoint outside its folder")
        removals = self._removals(snapshot, new)
        if not new and not removals:
            return
        stage, copies = transaction.new_stage(), self._is_outrun
        try:
            where = transaction.stage_uri(self._uri, stage)
            done = self._pool.on_each(lambda name, host: host.stage(shares[name], where, copies))
            if any(files and host not in done for host, files in shares.items()):
                raise ChannelLost
        except Exception as error:
            self._is_outrun |= isinstance(error, FileChanged)
            with contextlib.suppress(OSError):
                transaction.discard(self._store, self._uri, stage)
            raise
        self._generation += 1
        self._stored = {k: v for k, v in {**self._stored, **new}.items() if k not in removals}
        self._unapplied = stage, removals
        self._apply()

    def _apply(self) -> None:
        if self._unapplied is not None:
            transaction.commit(self._store, self._uri, *self._unapplied)
            self._unapplied = None

    def _removals(self, snapshot: Snapshot, new: dict[str, StoredFile]) -> set[str]:
        """What the script has removed, once later bursts have stored its successor."""
        gone: dict[int, dict[str, StoredFile]] = {}
        kept = dict(new)
        for name, stored in self._stored.items():
            hosts = [stored.host] if stored.host else snapshot.present
            if name in new or all(name in snapshot.present[host] for host in hosts):
                kept.setdefault(name, stored)
            else:
                gone.setdefault(stored.generation, {})[name] = stored
        removals = transaction.in_the_way(self._stored, new)
        for generation, files in gone.items():
            if supersedes({k: v for k, v in kept.items() if v.generation > generation}, files):
                removals.update(files)
        return removals
