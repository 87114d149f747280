"""One a host: samples it until told to stop. It runs beside the agent, or in a job within it."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from ..._launch.grace import ENDING_SIGNALS
from ..._storage.store import is_local
from ..._storage.uploader import Upload
from .._config import LaunchSpec, host_name, say
from .._format import SAMPLES, TABLES, Table, append, append_rows, hour_of
from .._samples import Reading, SystemEvent, as_lines, table_of

_SECONDS_BETWEEN_LOOKS = 1.0


class HostFiles:
    def __init__(self, folder: Path, host: str) -> None:
        self._folder, self._host = folder, host
        self._minute: list[SystemEvent] = []
        self._table: tuple[object, Path] | None = None

    def add(self, now: float, readings: Iterable[Reading]) -> None:
        if self._minute and now // 60 != self._minute[0].timestamp // 60:
            self.add_rows(table_of(self._minute))
            self._minute = []
        events = [
            SystemEvent(kind, name, dimension, round(value, 2), self._host, now)
            for kind, name, dimension, value in readings
        ]
        self._minute += events
        name = f"{hour_of(now)}/{int(now // 60 * 60)}.{self._host}.json"
        append(self._folder / SAMPLES / name, as_lines(events))

    def add_rows(self, rows: Table) -> None:
        first = rows["time"][0]
        if self._table is None or self._table[0] != (hour_of(first), rows.dtype):
            path = self._folder / TABLES / f"{int(first)}.{self._host}.bin"
            self._table = (hour_of(first), rows.dtype), path
        append_rows(self._table[1], rows)


def sample(
    spec: LaunchSpec,
    folder: Path,
    host: str,
    wait: Callable[[float], object],
    gpus: Sequence[str] | None = None,
) -> None:
    """`wait` sleeps, and returns something true to stop. `gpus` are the host's, if not all."""
    try:
        files, probe, last = HostFiles(folder, host), None, time.monotonic()
        while True:
            spec.refresh()
            settings, now = spec.settings, time.monotonic()
            if not settings.is_on:
                probe, last = None, now
            elif probe is None:
                from .probe import Probe  # Here, since a disabled profiler needs no psutil.

                probe, last = Probe(gpus), time.monotonic()
            elif now >= last + settings.interval:
                last = now
                files.add(time.time(), probe.read())
            left = last + settings.interval - time.monotonic()
            if wait(max(0, min(left, _SECONDS_BETWEEN_LOOKS))):
                return
    except Exception as error:
        say(f"{host} is no longer sampled, and training goes on: {error}")


def main() -> None:
    """The agent has blocked the ending signals, so that one that comes early is not lost."""
    spec = LaunchSpec(warns=True)
    upload = None if is_local(spec.run) else Upload(spec.run)
    folder = Path(upload.folder if upload else spec.run)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = None if visible is None else visible.split(",")
    sample(spec, folder, host_name(), partial(signal.sigtimedwait, ENDING_SIGNALS), gpus)
    if upload:
        upload.finish(None)
