"""Writes a worker's records from a thread of its own, behind a bounded queue."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import Any

from ..._storage import uploader
from ..._storage.store import is_local
from ..._storage.uploader import Upload
from .._config import Config
from .._format import close_worker, for_json
from .board import Board
from .files import WorkerFiles
from .step import Step

_SECONDS_BETWEEN_WRITES = 0.5
_EAGER_BYTES = 4 << 20  # With this much queued, the thread does not wait for its time.
_MOST_BYTES = 256 << 20  # With this much, training waits for the thread.
_SECONDS_OF_PATIENCE = 60


class Writer:
    def __init__(
        self,
        config: Config,
        header: dict[str, Any],
        marks_end: bool,
        on_error: Callable[[Exception], None],
    ) -> None:
        self.latest: Step | None = None
        # The name, the phase, the step and the value, which may still be on its way from a GPU.
        self.losses: collections.deque[tuple[str, str, int, Any]] = collections.deque()
        self._config, self._header, self._marks_end = config, header, marks_end
        self._on_error = on_error
        self._queue: collections.deque[tuple[Step | dict[str, Any], int]] = collections.deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._passes_begun = self._passes_done = 0
        self._is_wanted = self._is_closing = self._has_ended = False
        self._reported: Step | None = None
        self._uploads: dict[str, Upload] = {}
        self._thread = threading.Thread(target=self._run, name="ringfuse-debugger", daemon=True)
        self._thread.start()

    def put(self, item: Step | dict[str, Any], at_once: bool = False) -> None:
        size = item.bytes() if isinstance(item, Step) else 0
        with self._changed:
            self._await(lambda: self._bytes < _MOST_BYTES)
            self._queue.append((item, size))
            self._bytes += size
            if at_once or self._bytes > _EAGER_BYTES:
                self._wake()

    def flush(self) -> None:
        """Waits until all that was put is in the files."""
        with self._changed:
            begun = self._passes_begun
            self._wake()
            self._await(lambda: self._passes_done > begun)

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._wake()
            self._await(lambda: False)
        for uri, upload in self._uploads.items():
            closes = self._marks_end and uri == self._config.out_dir
            upload.finish(self._header["rank"] if closes else None)

    def _wake(self) -> None:
        self._is_wanted = True
        self._changed.notify_all()

    def _await(self, condition: Callable[[], bool]) -> None:
        while not (self._has_ended or condition()):
            if not self._changed.wait(_SECONDS_OF_PATIENCE):  # Each record written notifies.
                self._has_ended = True
                raise TimeoutError(f"writing has been stuck for {_SECONDS_OF_PATIENCE} s")

    def _local(self, uri: str) -> str:
        if not is_local(uri) and uri not in self._uploads:
            self._uploads[uri] = Upload(uri, __name__)
        return uri if is_local(uri) else self._uploads[uri].folder

    def _run(self) -> None:
        config, rank = self._config, self._header["rank"]
        try:
            with contextlib.ExitStack() as stack:
                files, board = WorkerFiles(self._local(config.out_dir), self._header), None
                stack.callback(files.close)
                if config.tensorboard_dir and self._header["saves"]:
                    board = Board(self._local(config.tensorboard_dir), rank)
                    stack.callback(board.close)
                while self._write_once(files, board):
                    pass
            if self._marks_end and is_local(config.out_dir):
                close_worker(config.out_dir, rank)
        except Exception as error:
            self._on_error(error)
        with self._changed:
            self._has_ended = True
            self._queue.clear()
            self._changed.notify_all()

    def _write_once(self, files: WorkerFiles, board: Board | None) -> bool:
        """Returns whether there may be more."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_wanted, _SECONDS_BETWEEN_WRITES)
            self._is_wanted, is_last = False, self._is_closing
            self._passes_begun += 1
            count = len(self._queue)
        self._write_progress(files)  # First, so that a reader of a step has the losses up to it.
        for _ in range(count):
            item, size = self._queue.popleft()
            if isinstance(item, Step):
                _write_step(files, item)
                if board:
                    board.add(item)
            else:
                files.add_line(item)
            with self._changed:
                self._bytes -= size
                self._changed.notify_all()
        files.flush()
        with self._changed:
            self._passes_done += 1
            self._changed.notify_all()
        return not is_last

    def _write_progress(self, files: WorkerFiles) -> None:
        series: dict[tuple[str, str], tuple[list[int], list[float | str]]] = {}
        for _ in range(len(self.losses)):
            name, phase, step, value = self.losses.popleft()
            steps, values = series.setdefault((name, phase), ([], []))
            steps.append(step)
            values.append(for_json(float(value)))
        if (latest := self.latest) and (series or latest is not self._reported):
            self._reported = latest
            losses = [[*key, *points] for key, points in series.items()]
            files.add_line({"reached": latest.number, "time": latest.time, "losses": losses})


def _write_step(files: WorkerFiles, step: Step) -> None:
    captures, parts = list(step.captures.values()), list[Any]()
    for each in captures:
        parts.append(each.statistics)
        if each.elements is not None and each.elements.size:
            parts.append(each.elements.data)
    line = {"step": step.number, "mode": step.mode.name, "mode_step": step.mode_step}
    line |= {"phase": step.phase.name, "time": step.time}
    files.add_step(line, [each.field for each in captures], parts)


def run_uploader(folder: str, uri: str, parent: str) -> None:
    uploader.run_uploader(folder, uri, parent, close_worker)
