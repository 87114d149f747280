"""Decides, for all of a job's hosts together, when a burst has ended and whether it is whole."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..._launch.calls import ChannelLost
from ..._storage.disk import PlainStamp
from .._host.bursts import QUIET_SECONDS, SECONDS_BETWEEN_LOOKS, Contents, Look
from .._shapes import StoredFile, has_shrunk, missing_parts, pattern_of, repeats
from .log import Log
from .owners import Owners
from .pool import HostPool

_LARGEST_SHARE = 0.05  # Of a core, for looking through folders that have grown large.
_SECONDS_TO_WARN_OF_NO_PAUSE = 60
# A save may stall between its parts, and one that has failed may clean up before the script exits.
_SECONDS_TO_TRUST_A_LESSER_BURST = 30
_SECONDS_BETWEEN_RESTLESS_VERSIONS = 3


class FileVersion(NamedTuple):
    host: str
    name: str
    stamp: PlainStamp

    def is_in(self, stored: Mapping[str, StoredFile]) -> bool:
        file = stored.get(self.name)
        return file is not None and (file.host, file.stamp) == (self.host, self.stamp)


class Snapshot(NamedTuple):
    """The hosts' folders at the end of a burst."""

    files: set[FileVersion]  # Those that are whole, and are their host's to store.
    present: dict[str, set[str]]  # All names, by host.


def _sizes(files: set[FileVersion]) -> dict[str, int]:
    return {file.name: file.stamp[0] for file in files}


class Snapshots:
    def __init__(
        self,
        pool: HostPool,
        owners: Owners,
        log: Log,
        stored: Callable[[], Mapping[str, StoredFile]],
        on_news: Callable[[], None],
    ) -> None:
        self.latest: Snapshot | None = None
        self.contents: dict[str, Contents] = {}  # By host, at the latest look.
        self._pool, self._owners, self._log = pool, owners, log
        self._stored, self._on_news = stored, on_news
        self._looking = threading.Lock()
        self._cost = 0.0
        self._at_rest: set[FileVersion] = set()  # When the last burst ended.
        self._rested_at = self._cut_at = -math.inf
        self._spoilt: set[FileVersion] = set()
        self._doubted_since: float | None = None
        self._missing_parts = 0
        self._took_restless_at = -math.inf
        self._ever_changed: set[str] = set()
        self._complete_as_they_are: set[str] = set()  # Patterns whose other parts never came.
        self._is_frozen = self._stop_found_rest = self._stop_found_burst = False
        # Files that changed without a pause: when the stop came, and when a process died.
        self._restless: set[str] = set()
        self._cut_while_restless: set[str] = set()

    def cut(self, by_the_stop: bool) -> None:
        """A process has died, so the burst that is under way, if any, may lack its part."""
        self._cut_while_restless.update(self._restless)
        if not (by_the_stop and self._stop_found_rest):
            self._cut_at = time.monotonic()

    def freeze(self) -> None:
        """The job has failed: no burst that has not ended by now counts."""
        self._is_frozen = True

    def before_stop(self, has_succeeded: bool) -> None:
        """Sees what is being written as the processes are signalled."""
        is_at_rest = False
        with contextlib.suppress(ChannelLost, OSError):
            is_at_rest = self.look() == 0 and self._doubted_since is None
        self._stop_found_rest = is_at_rest or has_succeeded
        self._stop_found_burst = not self._stop_found_rest
        self._restless = set() if has_succeeded else self._in_background()

    def keep_looking(self, is_over: threading.Event) -> None:
        pause, last_rest = SECONDS_BETWEEN_LOOKS, time.monotonic()
        while not is_over.wait(pause):
            left = 0.0
            with contextlib.suppress(ChannelLost, OSError):  # The end of the job reports these.
                left = self.look()
            pause = max(SECONDS_BETWEEN_LOOKS, self._cost / _LARGEST_SHARE)
            if left:
                pause = min(pause, max(left, self._cost))
            if left and time.monotonic() - last_rest <= _SECONDS_TO_WARN_OF_NO_PAUSE:
                continue
            last_rest = time.monotonic()
            if left:
                self._log.say(
                    f"Warning: no checkpoint has been stored for {_SECONDS_TO_WARN_OF_NO_PAUSE} s, "
                    f"since the writes to its folder have not paused for {QUIET_SECONDS:g} s"
                )

    def look(self, is_final: bool = False) -> float:
        """Takes a snapshot, or else returns the least time for which the burst will go on."""
        with self._looking:
            start = time.monotonic()
            answers = self._pool.on_each(lambda _, host: host.look_at_checkpoints())
            looks = [Look(*look) for look, _ in answers.values()]
            self.contents |= {k: Contents(*new) for k, (_, new) in answers.items() if new}
            if len(answers) < len(self._pool.names):
                self.freeze()
                raise ChannelLost
            if any(look.was_cut for look in looks):
                self.cut(by_the_stop=False)
            self._cost = max(look.cost for look in looks)
            quiet = min(look.quiet for look in looks)
            is_quiet = is_final or quiet >= QUIET_SECONDS
            # What goes on changing for that long after a burst is no part of it.
            lead = min(look.quiet_but_for_background for look in looks) - quiet
            if not is_quiet and lead < QUIET_SECONDS:
                return QUIET_SECONDS - quiet
            if not self._is_frozen or (is_final and self._repeats_the_last()):
                closed = self.closed_files(with_background=is_quiet or self._takes_restless(start))
                self._end_burst(closed, start, is_final)
            return 0

    def closed_files(self, with_background: bool) -> set[FileVersion]:
        return {
            FileVersion(host, *file)
            for host, contents in self.contents.items()
            for files in (contents.settled, contents.background if with_background else {})
            for file in files.items()
        }

    def _in_background(self) -> set[str]:
        return {name for contents in self.contents.values() for name in contents.background}

    def _takes_restless(self, now: float) -> bool:
        """A file that alone changes has no fellows to wait for, so any closed version will do."""
        changed = {file.name for file in self.closed_files(with_background=True) - self._at_rest}
        self._ever_changed |= changed  # One that has only ever been open is a log.
        held = {name for contents in self.contents.values() for name in contents.held}
        is_alone = len(changed | (held & self._ever_changed)) == 1
        is_due = is_alone and now - self._took_restless_at >= _SECONDS_BETWEEN_RESTLESS_VERSIONS
        self._took_restless_at = now if is_due else self._took_restless_at
        return is_due

    def _repeats_the_last(self) -> bool:
        """Then the save had ended before the process did."""
        burst = self.closed_files(with_background=False) - self._at_rest
        if not repeats(_sizes(burst), self._stored()):
            return False
        answers = self._pool.on_each(
            lambda name, host: host.sizes_show_progress([f.name for f in burst if f.host == name])
        )
        return all(answers.get(name) for name in self._pool.names)

    def _end_burst(self, closed: set[FileVersion], seen_at: float, is_final: bool) -> None:
        burst, stored = closed - self._at_rest, self._stored()
        sizes = _sizes(burst)
        in_question = [name for name in sizes if pattern_of(name) not in self._complete_as_they_are]
        missing = missing_parts(in_question, stored) if in_question else 0
        is_lesser = missing > 0 or has_shrunk(sizes, stored)
        is_cut = (
            self._is_frozen
            or self._cut_at > self._rested_at
            # A handler may have left the save by an exception, as `sys.exit` does.
            or (self._stop_found_burst and is_lesser)
            or has_shrunk({name: sizes[name] for name in self._restless & sizes.keys()}, stored)
        )
        if is_lesser and not (is_cut or is_final):
            if self._doubted_since is None or missing < self._missing_parts:
                self._doubted_since, self._missing_parts = seen_at, missing
            if seen_at - self._doubted_since < _SECONDS_TO_TRUST_A_LESSER_BURST:
                return
            self._complete_as_they_are.update(map(pattern_of, sizes if missing else ()))
        self._doubted_since, self._stop_found_burst = None, False
        if is_cut:
            self._cut_while_restless.update(self._in_background())
        doubtful = {f for f in burst if is_cut or f.name in self._cut_while_restless}
        if is_cut and self._repeats_the_last():
            doubtful -= self.closed_files(with_background=False)
        self._spoil(doubtful)
        # What is left of an earlier burst that the store never got is no checkpoint either.
        unstored = {file for file in self._at_rest - self._spoilt if not file.is_in(stored)}
        if is_cut and not unstored <= closed:
            self._spoilt |= unstored
        self._at_rest, self._rested_at = closed, seen_at
        self._take_snapshot(closed - self._spoilt)

    def _spoil(self, files: set[FileVersion]) -> None:
        if names := {file.name for file in files}:
            self._spoilt |= files
            self._cut_while_restless.difference_update(names)
            self._log.say(
                f"Warning: a process ended as {min(names)} was written, so that checkpoint may "
                "not be whole, and is not stored"
            )

    def _take_snapshot(self, whole: set[FileVersion]) -> None:
        # In the order of the hosts, so that none takes a name from one that came before it.
        owned = {file for file in sorted(whole) if self._owners.claim(file.host, [file.name])}
        present = {host: set(contents.present) for host, contents in self.contents.items()}
        if (snapshot := Snapshot(owned, present)) != self.latest:
            self.latest = snapshot
            self._on_news()
