"""Reads a run's files as they grow. A torn last line is one that is still to come."""

from __future__ import annotations

import collections
import json
import math
import re
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.documents import check_version
from .._rules.modes import modes
from .._storage.disk import CHUNK_BYTES, Stamp
from .._storage.runs import END_MARKER
from .._storage.store import Store, join
from ._format import Field, Statistics, read_header, segment_file
from ._tensors import statistics_of

_HEADER = re.compile(r"collections/worker_(\d+)\.json")
_CACHED_CHUNKS = 4
_LONGEST_PAUSE = 1.0


class Layout:
    """The tensors that a step has, and where. Most steps share theirs with others."""

    def __init__(self, fields: tuple[Field, ...]) -> None:
        self.places: dict[str, tuple[Field, int]] = {}
        self.bytes = 0
        for field in fields:
            self.places[field.name] = field, self.bytes
            self.bytes += field.statistics_bytes() + field.element_bytes()


class Record(NamedTuple):
    """A step that one worker saved."""

    step: int
    mode: modes
    mode_step: int
    phase: modes
    layout: Layout
    roles: dict[str, str]  # As they were then: a frozen weight may be trained later.
    segment: int
    offset: int


class Series(NamedTuple):
    steps: list[int]
    values: list[float]


class Worker:
    """The newest attempt of one rank."""

    def __init__(self, run: Run, header: dict[str, Any]) -> None:
        self.header = header
        self.rank: int = header["rank"]
        self.name = f"worker_{self.rank}"
        self.records: list[Record] = []
        self.by_step: dict[modes, dict[int, Record]] = {mode: {} for mode in modes}
        self.layouts: dict[modes, set[Layout]] = {mode: set() for mode in modes}
        self.tensors: dict[str, dict[str, Any]] = {}  # Their collections and role.
        self.losses: dict[tuple[str, modes], Series] = {}
        self.progress: list[tuple[int, float]] = []  # A step, and when it began.
        self.notes: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
        self._run = run
        self._segment = self._position = 0
        self._waiting = collections.deque[Record]()  # For their bytes to be stored.
        self._layouts: dict[tuple[Field, ...], Layout] = {}
        self._latest: dict[str, Layout] = {}
        self._roles: dict[str, str] | None = None  # Steps share it until a tensor is described.

    def file(self, kind: str, number: int) -> str:
        return segment_file(kind, self.rank, self.header["attempt"], number)

    def catch_up(self, files: dict[str, Stamp], is_final: bool) -> None:
        while (stamp := files.get(name := self.file("index", self._segment))) and (
            stamp.size > self._position
        ):
            uri, segment = join(self._run.uri, name), self._segment
            data = Store().read_at_once(uri, self._position)
            *lines, torn = data.split(b"\n")
            self._position += len(data) - len(torn)
            try:
                for line in lines:
                    self._take(uri, json.loads(line))
            except (json.JSONDecodeError, UnicodeError, LookupError, TypeError) as error:
                raise ValueError(f"{uri} is damaged: {error!r}") from None
            if segment == self._segment:
                break
        sizes: dict[int, int] = {}
        while self._waiting:
            record = self._waiting[0]
            if record.segment not in sizes:
                sizes[record.segment] = files.get(self.file("events", record.segment), (0,))[0]
            if sizes[record.segment] >= record.offset + record.layout.bytes:
                self.records.append(record)
                for mode, step in (record.mode, record.mode_step), (modes.GLOBAL, record.step):
                    self.by_step[mode][step] = record
                    self.layouts[mode].add(record.layout)
            elif not is_final:
                return
            self._waiting.popleft()

    def _take(self, uri: str, line: dict[str, Any]) -> None:
        if "step" in line:
            mode = line["mode"]
            if "tensors" in line:
                fields = tuple(Field(n, d, tuple(s), tuple(r)) for n, d, s, r in line["tensors"])
                if fields not in self._layouts:
                    self._layouts[fields] = Layout(fields)
                self._latest[mode] = self._layouts[fields]
            numbers = line["step"], modes[mode], line["mode_step"], modes[line["phase"]]
            if self._roles is None:
                self._roles = {name: each["role"] for name, each in self.tensors.items()}
            if line["step"] in self._run.steps:
                self._waiting.append(Record(*numbers, self._latest[mode], self._roles, *line["at"]))
        elif "reached" in line:
            self.progress.append((line["reached"], line["time"]))
            for name, phase, steps, values in line["losses"]:
                series = self.losses.setdefault((name, modes[phase]), Series([], []))
                series.steps.extend(steps)
                series.values.extend(map(float, values))
        elif "tensor" in line:
            self.tensors[line["tensor"]], self._roles = line, None
        elif "version" in line:
            check_version(uri, line["version"])
        elif "next" in line:
            self._segment, self._position = self._segment + 1, 0
        else:
            self.notes[next(iter(line))].append(line)

    def read(self, record: Record, start: int, length: int) -> memoryview:
        return self._run.read(self.file("events", record.segment), record.offset + start, length)


class Saved:
    """One tensor, of one worker's step."""

    def __init__(self, worker: Worker, record: Record, name: str) -> None:
        self.worker, self.record, self.name = worker, record, name
        self.field, self._start = record.layout.places[name]
        self.shape, self.is_raw = self.field.shape, bool(self.field.dtype)
        self.role = record.roles.get(name, "")

    def value(self) -> NDArray[Any]:
        start, dtype = self._start + self.field.statistics_bytes(), self.field.dtype
        data = self.worker.read(self.record, start, self.field.element_bytes())
        return np.frombuffer(data, dtype).reshape(self.shape).copy()

    def statistics(self) -> Statistics | None:
        """None if only the shape was kept."""
        data: bytes | memoryview
        if self.field.reductions:
            data = self.worker.read(self.record, self._start, self.field.statistics_bytes())
        elif self.is_raw:
            data = statistics_of(self.value())
        else:
            return None
        return Statistics.unpack(data, math.prod(self.shape))


class Run:
    def __init__(self, uri: str, steps: range) -> None:
        self.uri, self.steps = uri, steps
        self.workers: dict[int, Worker] = {}
        self.has_ended = self.has_files = False
        self._headers: dict[int, tuple[Stamp, dict[str, Any]]] = {}
        self._chunks = collections.deque[tuple[str, int, bytes]](maxlen=_CACHED_CHUNKS)
        self._not_before = 0.0

    @property
    def size(self) -> int:
        """The number of workers that the job has."""
        return next((int(each.header["workers"]) for each in self.workers.values()), 0)

    def savers(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.header["saves"]]

    def refresh(self, at_once: bool = True) -> None:
        """Unless `at_once`, it spends at most a tenth of the time on listing files."""
        if self.has_ended or not (at_once or time.monotonic() >= self._not_before):
            return
        start = time.monotonic()
        # First, so that the listing has all that was written before the marker.
        has_ended = Store().exists(join(self.uri, END_MARKER))
        files = Store().find(self.uri)
        pause = min(9 * (time.monotonic() - start), _LONGEST_PAUSE)
        self._find_workers(files)
        for worker in self.workers.values():
            worker.catch_up(files, has_ended)
        self.has_ended, self.has_files = has_ended, bool(files)
        self._not_before = time.monotonic() + pause

    def _find_workers(self, files: dict[str, Stamp]) -> None:
        for name, stamp in files.items():
            match = name.startswith("collections/") and _HEADER.fullmatch(name)
            if match and self._headers.get(int(match[1]), (None,))[0] != stamp:
                self._headers[int(match[1])] = stamp, read_header(join(self.uri, name))
        headers = [header for _, (_, header) in sorted(self._headers.items())]
        workers = {}
        for header in headers:
            if header["workers"] == headers[0]["workers"]:  # Others are of an earlier attempt.
                known = self.workers.get(header["rank"])
                is_same = known and known.header["attempt"] == header["attempt"]
                workers[header["rank"]] = known if known and is_same else Worker(self, header)
        self.workers = workers

    def read(self, name: str, start: int, length: int) -> memoryview:
        """It reads ahead, since steps are mostly asked for in order."""
        for cached, offset, data in self._chunks:
            if cached == name and offset <= start and start + length <= offset + len(data):
                return memoryview(data)[start - offset : start - offset + length]
        uri = join(self.uri, name)
        data = Store().read_at_once(uri, start, max(length, CHUNK_BYTES)) if length else b""
        if len(data) < length:
            raise ValueError(f"{uri} has been cut short")
        self._chunks.append((name, start, data))
        return memoryview(data)[:length]
