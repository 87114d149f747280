"""Reads a profile: the ranks at once, and the hosts one at a time, since each may be large."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from .._base.documents import LaterFormat, load_stored
from .._storage.runs import END_MARKER
from .._storage.store import Store, join
from ._format import MANIFEST, SAMPLES, TABLES, WORKERS, Table, checked, read_rows
from ._ranks import Rank, in_words
from ._samples import parse_lines, table_of

_HOST_FILE = re.compile(r"(?:\d+/)?(\d+)\.(.+)\.(?:json|bin)")
_PARALLEL_READS = 8
_MOST_NAMED = 8
_SECONDS_OF_SILENCE = 130  # Two of the longest intervals between samples.


class Host(NamedTuple):
    name: str
    times: Table
    columns: dict[str, Table]  # What a sample lacks is NaN.

    def gpus(self, dimension: str) -> dict[str, Table]:
        pairs = ((name.partition(":"), values) for name, values in self.columns.items())
        return {gpu: values for (kind, _, gpu), values in pairs if kind == dimension}

    def between(self, begin: float, end: float) -> Host:
        part = slice(*np.searchsorted(self.times, (begin, end)))
        return Host(self.name, self.times[part], {n: v[part] for n, v in self.columns.items()})


def host_files(run: str, folder: str) -> dict[str, list[tuple[int, str]]]:
    """For each host, its files' times and URIs, in order."""
    found = collections.defaultdict(list)
    for name in Store().find(join(run, folder)):
        if match := _HOST_FILE.fullmatch(name):
            found[match[2]].append((int(match[1]), join(run, folder, name)))
    return {host: sorted(found[host]) for host in sorted(found, key=naturally)}


def naturally(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def listed(noun: str, names: Iterable[object]) -> str:
    words = list(map(str, names))
    if len(words) > _MOST_NAMED:
        words[_MOST_NAMED - 1 :] = [f"{len(words) - _MOST_NAMED + 1} more"]
    return f"{noun}s {', '.join(words[:-1])} and {words[-1]}" if words[1:] else f"{noun} {words[0]}"


class Profile:
    """`began`, `ended` and `gaps()` are whole once `hosts()` has been gone through."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.has_ended = Store().exists(join(uri, END_MARKER))
        self._damaged: list[str] = []
        self._torn: list[str] = []
        self._last_samples: dict[str, float] = {}
        self.manifest: dict[str, Any] = {}
        with contextlib.suppress(FileNotFoundError), self._passing_over(MANIFEST):
            self.manifest = checked(self._json(join(uri, MANIFEST)), began=(int, float), hosts=dict)
        self._samples, self._tables = host_files(uri, SAMPLES), host_files(uri, TABLES)
        self.ranks = self._read_ranks()
        self.is_empty = not (self._samples or self._tables or self.ranks)
        begins = [rank.loop_began for rank in self.ranks if rank.loop_began]
        self.loop_began = max(begins, default=None)
        self.loop_ended = max((rank.loop_ended or 0 for rank in self.ranks), default=0) or None
        self.began: float = self.manifest.get("began") or min(begins, default=np.inf)
        self.ended: float = self.loop_ended or -np.inf

    @staticmethod
    def _json(uri: str) -> dict[str, Any]:
        return load_stored(uri, Store().read_at_once(uri))

    @contextlib.contextmanager
    def _passing_over(self, name: str) -> Iterator[None]:
        try:
            yield
        except LaterFormat:
            raise
        except (ValueError, KeyError, TypeError):
            self._damaged.append(name.removeprefix(join(self.uri, "")))

    def _read_ranks(self) -> list[Rank]:
        def read(uri: str) -> Rank | None:
            with self._passing_over(uri), contextlib.suppress(FileNotFoundError):
                return Rank(self._json(uri), read_rows(uri.removesuffix("json") + "bin"))
            return None

        folder = join(self.uri, WORKERS)
        headers = [join(folder, name) for name in Store().find(folder) if name.endswith(".json")]
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            found = sorted(filter(None, pool.map(read, headers)), key=lambda rank: rank.seconds)
        # A rank may have been several processes, one after another. The longest counts.
        longest = {rank.number: rank for rank in found}
        return [longest[number] for number in sorted(longest)]

    def hosts(self) -> Iterator[Host]:
        for name in sorted({*self._samples, *self._tables}, key=naturally):
            if parts := [part for part in self._parts_of(name) if len(part)]:
                host = _joined(name, parts)
                self._last_samples[name] = last = float(host.times[-1])
                self.began, self.ended = min(self.began, host.times[0]), max(self.ended, last)
                yield host

    def _parts_of(self, host: str) -> Iterator[Table]:
        covered = -np.inf
        for _, uri in self._tables.get(host, ()):
            with self._passing_over(uri):
                rows = read_rows(uri)
                yield from self._parse(host, covered, rows["time"][0] - 59 if len(rows) else 0)
                covered = rows["time"][-1] if len(rows) else covered
                yield rows
        yield from self._parse(host, covered, np.inf)

    def _parse(self, host: str, after: float, before: float) -> Iterator[Table]:
        """The minutes that no table has."""
        for minute, uri in self._samples.get(host, ()):
            if after < minute and minute + 1 <= before:
                events, torn = parse_lines(Store().read_at_once(uri))
                self._torn += [host] * torn
                yield table_of(events)

    def gaps(self) -> list[str]:
        """What is missing, and what was not recorded, in sentences."""
        found = [*self._missing_hosts(), *self._missing_ranks()]
        if not self.has_ended:
            found.insert(0, "The run has not ended: it is still training, or was killed")
        if self._torn:
            hosts, count = listed("host", dict.fromkeys(self._torn)), len(self._torn)
            lines = "A torn line" if count == 1 else f"{count} torn lines"
            found.append(f"{lines} in the samples of {hosts} could not be read")
        if self._damaged:
            found.append(f"Left out as damaged: the {listed('file', sorted(self._damaged))}")
        notes = {str(note): None for rank in self.ranks for note in rank.about["notes"] if note}
        return [f"{text[0].upper()}{text[1:]}." for text in (*found, *notes)]

    def _missing_hosts(self) -> Iterator[str]:
        sampled, planned = self._last_samples, self.manifest.get("hosts", {})
        # The launcher may know a host by another name than its own.
        own_names = {rank.number: rank.host for rank in self.ranks}
        names = [
            own_names.get(ranks[0], name) if ranks else name for name, ranks in planned.items()
        ]
        expected = (
            {*names, *own_names.values()} if len(sampled) < len(names) else own_names.values()
        )
        if missing := sorted(set(expected) - sampled.keys(), key=naturally):
            yield f"The samples of {listed('host', missing)} are missing"
        for name, last in list(sampled.items()):
            if (silence := self.ended - last) > _SECONDS_OF_SILENCE:
                yield f"The samples of host {name} stop {in_words(silence)} before the end"

    def _missing_ranks(self) -> Iterator[str]:
        if not self.ranks:
            yield "No rank has recorded a step or a collective, so only the hosts are judged"
            return
        size = max(rank.about["ranks"] for rank in self.ranks)
        if missing := sorted(set(range(size)) - {rank.number for rank in self.ranks}):
            yield f"The steps of {listed('rank', missing)} are missing"
        if self.has_ended and (cut := [r.number for r in self.ranks if not r.about["closed"]]):
            yield f"The last steps of {listed('rank', cut)} are missing: the process was killed"


def _joined(name: str, parts: Sequence[Table]) -> Host:
    names = [part.dtype.names or () for part in parts]

    def column(key: str, dtype: str) -> Table:
        pieces = [p[key] if key in own else np.full(len(p), np.nan) for p, own in zip(parts, names)]
        return np.concatenate(pieces, dtype=dtype)

    keys = sorted(set().union(*names) - {"time"}, key=naturally)
    return Host(name, column("time", "f8"), {key: column(key, "f4") for key in keys})
