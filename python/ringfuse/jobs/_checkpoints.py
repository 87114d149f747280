"""Stores each burst of writes to the hosts' checkpoint folders, whole or not at all."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from .._launch.calls import ChannelLost
from .._storage import transaction
from .._storage.disk import FileChanged, PlainStamp
from .._storage.store import Store, join
from .._threads import in_thread
from ._bursts import QUIET_SECONDS, SECONDS_BETWEEN_LOOKS, Contents, Look
from ._log import Log
from ._owners import Owners
from ._pool import HostPool
from ._shapes import StoredFile, has_shrunk, lacks_shards, supersedes

_LARGEST_SHARE = 0.05  # Of a core, for looking through folders that have grown large.
_SECONDS_BETWEEN_TRIES = 1.0
_SECONDS_TO_WARN_OF_NO_PAUSE = 60
# A script that has failed in a save may clean up for a while before it exits.
_SECONDS_TO_TRUST_A_SMALLER_FILE = 30


class _Snapshot(NamedTuple):
    """The hosts' folders at the end of a burst."""

    files: dict[str, dict[str, PlainStamp]]  # By host: those that are whole, and are its to store.
    present: dict[str, set[str]]


class Checkpoints:
    def __init__(self, uri: str, pool: HostPool, owners: Owners, log: Log) -> None:
        self._uri, self._pool, self._owners, self._log = uri, pool, owners, log
        self._store = Store()
        transaction.recover(self._store, uri)
        self._stored = {name: StoredFile(each.size) for name, each in self._store.find(uri).items()}
        self._generation = 0
        self._unapplied: tuple[str, set[str]] | None = None  # A commit that the store cut short.

        self._looking = threading.Lock()
        self._cost = 0.0
        self._contents: dict[str, Contents] = {}  # At the latest look.
        self._at_rest: dict[str, dict[str, PlainStamp]] = {}  # At the latest snapshot.
        self._spoilt: dict[str, dict[str, PlainStamp]] = {host: {} for host in pool.names}
        self._snapshot: _Snapshot | None = None
        self._is_cut = self._is_frozen = False
        self._stop_found_rest = self._stop_found_burst = False
        self._doubted_since: float | None = None
        # Files that changed without a pause: when the stop came, and when a process died.
        self._restless: set[str] = set()
        self._cut_while_restless: set[str] = set()
        self._has_news, self._is_over = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    def stored_files(self) -> dict[str, str]:
        return {name: join(self._uri, name) for name in self._stored}

    def start(self) -> None:
        self._threads = [in_thread(self._keep_looking), in_thread(self._keep_storing)]

    def cut(self, by_the_stop: bool) -> None:
        """A process has died, so the burst that is under way, if any, may lack its part."""
        self._is_cut |= not (by_the_stop and self._stop_found_rest)
        self._cut_while_restless |= self._restless

    def freeze(self) -> None:
        """The job has failed: no burst that has not ended by now is stored."""
        self._is_frozen = True

    def before_stop(self, has_succeeded: bool) -> None:
        """Sees what is being written as the processes are signalled."""
        is_at_rest = False
        with contextlib.suppress(ChannelLost, OSError):
            is_at_rest = self._look() == 0 and self._doubted_since is None
        self._stop_found_rest = is_at_rest or has_succeeded
        self._stop_found_burst = not self._stop_found_rest
        self._restless = set() if has_succeeded else self._in_background()

    def finish(self) -> dict[str, list[str]]:
        """Once all processes have ended. Returns each host's files that the store lacks."""
        self._is_over.set()
        self._has_news.set()
        for thread in self._threads:
            thread.join()
        with contextlib.suppress(ChannelLost):
            self._look(is_final=True)
        with contextlib.suppress(ChannelLost, FileChanged):
            self._store_snapshot()
        return {host: sorted(self._unstored(host)) for host in self._contents}

    # Finding the ends of bursts.

    def _keep_looking(self) -> None:
        pause, last_rest = SECONDS_BETWEEN_LOOKS, time.monotonic()
        while not self._is_over.wait(pause):
            left = 0.0
            with contextlib.suppress(ChannelLost, OSError):  # The end of the job reports these.
                left = self._look()
            now = time.monotonic()
            pause = max(SECONDS_BETWEEN_LOOKS, self._cost / _LARGEST_SHARE)
            pause = min(pause, max(left, self._cost)) if left else pause
            last_rest = last_rest if left else now
            if now - last_rest > _SECONDS_TO_WARN_OF_NO_PAUSE:
                last_rest = now
                self._log.say(
                    f"Warning: no checkpoint has been stored for {_SECONDS_TO_WARN_OF_NO_PAUSE} s, "
                    f"since the writes to its folder have not paused for {QUIET_SECONDS:g} s"
                )

    def _look(self, is_final: bool = False) -> float:
        """Takes a snapshot, or else returns the least time for which the burst will go on."""
        with self._looking:
            answers = self._pool.on_each(lambda _, host: host.look_at_checkpoints())
            looks = [Look(*look) for look, _ in answers.values()]
            self._contents |= {k: Contents(*new) for k, (_, new) in answers.items() if new}
            self._is_cut |= any(look.was_cut for look in looks)
            if len(answers) < len(self._pool.names):
                self.freeze()
                raise ChannelLost
            self._cost = max(look.cost for look in looks)
            quiet = min(look.quiet for look in looks)
            burst_quiet = min(look.quiet_but_for_background for look in looks)
            if is_final or quiet >= QUIET_SECONDS:
                self._end_burst(with_background=True, is_final=is_final)
            elif burst_quiet - quiet >= QUIET_SECONDS:  # So what still changes is no part of it.
                self._end_burst(with_background=False, is_final=False)
            else:
                return QUIET_SECONDS - quiet
            return 0

    def _in_background(self) -> set[str]:
        return {name for contents in self._contents.values() for name in contents.background}

    def _end_burst(self, with_background: bool, is_final: bool) -> None:
        closed, new = {}, {}
        for host, contents in self._contents.items():
            closed[host] = {**contents.settled, **(contents.background if with_background else {})}
            earlier = self._at_rest.get(host, {})
            new[host] = {k: stamp for k, stamp in closed[host].items() if earlier.get(k) != stamp}
        sizes = {name: stamp[0] for files in new.values() for name, stamp in files.items()}
        is_smaller = has_shrunk(sizes, self._stored)
        # A handler may have left the save by an exception, as `sys.exit` does.
        self._is_cut |= self._stop_found_burst and (is_smaller or lacks_shards(sizes, self._stored))
        self._is_cut |= has_shrunk(
            {k: sizes[k] for k in self._restless & sizes.keys()}, self._stored
        )
        if is_smaller and not is_final and not self._is_cut:
            self._doubted_since = self._doubted_since or time.monotonic()
            if time.monotonic() - self._doubted_since < _SECONDS_TO_TRUST_A_SMALLER_FILE:
                return
        is_cut, self._is_cut = self._is_cut, False
        self._doubted_since, self._stop_found_burst = None, False
        if self._is_frozen:
            return
        spoilt = set(sizes) if is_cut else self._cut_while_restless & sizes.keys()
        self._cut_while_restless |= self._in_background() if is_cut else set()
        self._cut_while_restless -= spoilt
        if spoilt:
            for host, files in new.items():
                self._spoilt[host] |= {name: files[name] for name in spoilt & files.keys()}
            self._log.say(
                f"Warning: a process ended as {min(spoilt)} was written, so that checkpoint may "
                "not be whole, and is not stored"
            )
        self._at_rest = closed
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        present = {host: set(contents.present) for host, contents in self._contents.items()}
        files = {
            host: {k: stamp for k, stamp in closed.items() if self._spoilt[host].get(k) != stamp}
            for host, closed in self._at_rest.items()
        }
        for host in [*self._pool.names, *reversed(self._pool.names)]:  # Claim, then see who won.
            files[host] = {
                name: files[host][name] for name in self._owners.claim(host, files[host])
            }
        if (snapshot := _Snapshot(files, present)) != self._snapshot:
            self._snapshot = snapshot
            self._has_news.set()

    # Storing them.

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
        if (snapshot := self._snapshot) is None:
            return
        shares = {
            host: {name: stamp for name, stamp in files.items() if not self._has(host, name, stamp)}
            for host, files in snapshot.files.items()
        }
        new = {
            name: StoredFile(stamp[0], self._generation + 1, host, stamp)
            for host, files in shares.items()
            for name, stamp in files.items()
        }
        if not all(map(transaction.is_plain_name, new)):
            raise PermissionError("a host has named a checkpoint outside its folder")
        removals = self._removals(snapshot, new)
        if not new and not removals:
            return
        stage = transaction.new_stage()
        try:
            where = transaction.stage_uri(self._uri, stage)
            done = self._pool.on_each(lambda name, host: host.stage(shares[name], where))
            if any(files and host not in done for host, files in shares.items()):
                raise ChannelLost
        except Exception:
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

    def _has(self, host: str, name: str, stamp: PlainStamp) -> bool:
        stored = self._stored.get(name)
        return stored is not None and (stored.host, stored.stamp) == (host, stamp)

    def _removals(self, snapshot: _Snapshot, new: dict[str, StoredFile]) -> set[str]:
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

    def _unstored(self, host: str) -> Iterator[str]:
        contents = self._contents[host]
        yield from contents.held
        for name, stamp in {**contents.settled, **contents.background}.items():
            if not self._has(host, name, stamp):
                yield name
