"""Turns the phase timer's measurements into one rank's files, off the training thread."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ... import _core
from ..._comm.worker_rank import find_place
from .._config import Settings, host_name
from .._events import (
    COLLECTIVES,
    OF_COLLECTIVES,
    OF_OPERATORS,
    OF_STEPS,
    STEP_PREFIX,
    STEPS,
    Event,
    EventFile,
    event,
)
from .._format import (
    BUCKET,
    PHASES,
    SLICE,
    STEP,
    SUMMED,
    WORKERS,
    Kind,
    Table,
    append_rows,
    write_json,
)
from .._ranks import duration_of

_WARM_UP_STEPS = 2
_MOST_STEP_EVENTS = 200  # At each flush, so that very short steps cost no more than others.
_MOST_EARLY_SPANS = 5000
_BUSY_SHARE = 0.2  # Of the time, in which a thread that counts as busy wants a core.


class Journal:
    def __init__(self, folder: Path, phase_timer: _core.PhaseTimer, about: dict[str, Any]) -> None:
        """`about` goes into the rank's header, as it is at each flush."""
        self.folder, self.worker = folder, f"{os.getpid()}-{host_name()}"
        self.epoch = time.time() - time.monotonic()
        self.unusual: set[int] = set()
        self.events = {
            suffix: collections.deque[Event]()
            for suffix in (OF_STEPS, OF_OPERATORS, OF_COLLECTIVES)
        }
        self.has_many_spans = False
        self._phase_timer, self._about = phase_timer, about
        self._files = {suffix: EventFile(folder, self.worker, suffix) for suffix in self.events}
        self._began = self._sliced = time.monotonic()
        self._name = f"{WORKERS}/{int(time.time())}_{self.worker}"
        self._slice = np.zeros(len(Kind), SLICE)
        self._seen = collections.Counter[Kind]()
        self._durations = {kind: collections.Counter[int]() for kind in (Kind.TRAIN, Kind.EVAL)}
        self._threads, self._threads_read = _core.thread_times(), time.monotonic()
        self._busy_threads = collections.Counter[int]()
        self._spans = 0

    def add_starting(self) -> None:
        """What has been measured so far came before the job."""
        rows = np.frombuffer(self._phase_timer.take_steps(), STEP)
        self._add(rows, Kind.STARTING)

    def flush(self, settings: Settings, is_last: bool = False) -> None:
        rows, spans = (
            np.frombuffer(self._phase_timer.take_steps(), STEP),
            self._phase_timer.take_spans(),
        )
        if not settings.is_on and not is_last:
            return
        if is_first := "rank" not in self._about:
            self._about["rank"], self._about["ranks"] = find_place()
            self._about["cores"] = len(os.sched_getaffinity(0))
        kinds = self._add(rows, Kind.UNDIVIDED)
        if len(rows) and not is_last:
            self._add_thread_times(kinds)
        self._add_spans(spans)
        for suffix, queue in self.events.items():
            taken = [queue.popleft() for _ in range(len(queue))]
            self._files[suffix].add(taken, self._about, settings)
            if is_last:
                self._files[suffix].close()
        now = time.monotonic()  # Slices grow with the run, so that a long one stays small.
        if is_first or is_last or now - self._sliced >= min(60, (now - self._began) / 60):
            self._sliced = now
            self._write_slice(is_last)

    def _add(self, rows: Table, before_steps: Kind) -> set[Kind]:
        kinds = np.select(
            [rows["number"] < 0, rows["trains"] > 0], [before_steps, Kind.TRAIN], Kind.EVAL
        )
        durations = duration_of(rows)
        for kind in self._durations:
            places = np.flatnonzero(kinds == kind)
            kinds[places[: max(0, _WARM_UP_STEPS - self._seen[kind])]] = Kind.UNUSUAL
            self._seen[kind] += len(places)
        kinds[np.isin(rows["number"], list(self.unusual))] = Kind.UNUSUAL
        for kind in (present := set(map(Kind, np.unique(kinds)))):
            own, sums = rows[kinds == kind], self._slice[kind]
            sums["kind"], sums["begin"] = kind, sums["begin"] or self.epoch + own["begin"][0]
            sums["end"] = self.epoch + own["begin"][-1] + durations[kinds == kind][-1]
            sums["steps"] += np.count_nonzero(own["number"] >= 0)
            for name in SUMMED:
                sums[name] += own[name].sum()
            if kind in self._durations:
                buckets = np.log(np.maximum(durations[kinds == kind], 1e-7)) / BUCKET
                self._durations[kind].update(buckets.round().astype(int).tolist())
        steps = rows[rows["number"] >= 0]
        for row in steps[steps["number"] == 0]:  # A script may fetch a batch, and then set up more.
            self._about["first_pass"] = self.epoch + row["begin"] + row["data"] + row["other"]
        self.events[OF_STEPS].extend(self._step_events(steps[:_MOST_STEP_EVENTS]))
        return present

    def _step_events(self, steps: Table) -> Iterator[Event]:
        for number, trains, begin, *rest in steps.tolist():
            phases, (last_round, agreed) = rest[: len(PHASES)], rest[-2:]
            args = {name: round(1e6 * seconds) for name, seconds in zip(PHASES, phases)}
            if agreed:
                args |= {"round": int(last_round), "agreed": round(1e6 * (self.epoch + agreed))}
            name, begin = STEP_PREFIX + ("TRAIN" if trains else "EVAL"), self.epoch + begin
            yield event(
                name, "step", STEPS, begin, begin + sum(phases), step_num=int(number), **args
            )

    def _add_thread_times(self, kinds: set[Kind]) -> None:
        earlier, self._threads = self._threads, _core.thread_times()
        self._threads.pop(str(threading.get_native_id()), None)  # The profiler's is not the job's.
        since, self._threads_read = self._threads_read, time.monotonic()
        if not (kinds == {Kind.UNDIVIDED} or kinds <= self._durations.keys()):
            return
        sums, busy = self._slice[min(kinds)], 0
        for thread, (running, queued) in self._threads.items():
            ran, waited = earlier.get(thread, (0, 0))
            sums["running"] += running - ran
            sums["queued"] += queued - waited
            busy += running - ran + queued - waited > _BUSY_SHARE * (self._threads_read - since)
        self._busy_threads[busy] += 1
        self._about["busy_threads"] = self._busy_threads.most_common(1)[0][0]

    def _add_spans(self, spans: list[tuple[int, float, float, str, bytes, int, int]]) -> None:
        self._spans += len(spans)
        self.has_many_spans = self._spans > _MOST_EARLY_SPANS
        for phase, begin, end, collective, tensor, tensors, size in spans:
            times = self.epoch + begin, self.epoch + end
            if collective:
                args = {
                    "tensor": tensor.decode(errors="replace"),
                    "tensors": tensors,
                    "bytes": size,
                }
                each = event(collective, "collective", COLLECTIVES, *times, **args)
                self.events[OF_COLLECTIVES].append(each)
            elif end - begin >= 1e-6:
                self.events[OF_STEPS].append(event(PHASES[phase], "phase", STEPS, *times))

    def _write_slice(self, is_last: bool) -> None:
        sums, self._slice = self._slice[self._slice["begin"] > 0], np.zeros(len(Kind), SLICE)
        append_rows(self.folder / f"{self._name}.bin", sums)
        durations = {kind.name: counts for kind, counts in self._durations.items()}
        header = {**self._about, "durations": durations, "closed": is_last}
        write_json(f"{self.folder}/{self._name}.json", header)
