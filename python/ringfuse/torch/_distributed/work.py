"""Operations in flight, as torch's `Work` and `Future`."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ringfuse import RingfuseError, poll, synchronize

from .steps import Step

_MOST_UNCLAIMED = 1024
_POLL_SECONDS = 0.001
_numbers = itertools.count()


def _handle_of_stream(gpu: Any) -> int:
    """The current one's, without the microseconds that a `Stream` takes to make."""
    return torch._C._cuda_getCurrentRawStream(gpu.index)


class Work(dist.Work):
    """Whichever thread waits first drives the steps, and writes their outputs."""

    def __init__(self, tracker: Tracker, steps: list[Step], outputs: list[Tensor]) -> None:
        super().__init__()
        self._tracker, self._steps, self.outputs = tracker, steps, outputs
        self.number = next(_numbers)
        self._finishing = threading.Lock()
        self._error: Exception | None = None
        self._future: Future[Any] | None = None
        self._written: Any = None  # On a GPU, the event after which the outputs are ready.
        self._written_on = 0  # The stream that has waited already.
        self.gpu = outputs[0].device if outputs and outputs[0].is_cuda else None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise RingfuseError(f"the operation is still running after {timeout}")
                time.sleep(_POLL_SECONDS)
        self._tracker.finish_before(self)
        self.finish()
        self._tracker.release(self)
        if self._error is not None:
            raise self._error
        if self._written is not None and self._written_on != _handle_of_stream(self.gpu):
            torch.cuda.current_stream(self.gpu).wait_event(self._written)
        return True

    def finish(self) -> None:
        """Waits, and keeps an error for `wait`."""
        with self._finishing:
            self._finish()

    def _finish(self) -> None:
        if not self._steps:
            return
        while self._steps:  # A KeyboardInterrupt leaves the rest for the next wait.
            handle, deliver = self._steps[0]
            try:
                output = synchronize(handle)
                if deliver is not None:
                    deliver(output)
            except Exception as error:
                self._error = self._error or error
            del self._steps[0]
        if self.gpu is not None:
            self._written = torch.cuda.current_stream(self.gpu).record_event()
            self._written_on = _handle_of_stream(self.gpu)

    def is_completed(self) -> bool:
        if not self._finishing.acquire(blocking=False):
            return False
        try:
            if not all(poll(step.handle) for step in self._steps):
                return False
            self._finish()
        finally:
            self._finishing.release()
        return self._written is None or bool(self._written.query())

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def get_future(self) -> Future[Any]:
        if self._future is None:
            promise: Future[Any] = Future(devices=None if self.gpu is None else [self.gpu])
            # C++ takes `set_exception` for a value, but a callback that raises for an error.
            self._future = promise.then(Future.value)
            if self._steps:
                self._tracker.fulfil_later(self, promise)
            else:
                self.fulfil(promise)
        return self._future

    def fulfil(self, promise: Future[Any]) -> None:
        try:
            outputs = self.result()
        except Exception as error:
            promise.set_exception(error)
        else:
            promise.set_result(outputs)


class Tracker:
    """Holds a group's works until they are waited for, and completes their futures in a thread."""

    def __init__(self) -> None:
        # torch's C++ may hold a work without its Python half, which must not die before the wait.
        self._held: dict[int, Work] = {}
        self._last_count: Work | None = None
        self._promised: queue.SimpleQueue[tuple[Work, Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="ringfuse-futures", daemon=True)
        self._streams: dict[torch.device, Any] = {}
        self._closed = False
        self._thread.start()

    def track(self, steps: list[Step], outputs: list[Tensor]) -> Work:
        if len(self._held) >= _MOST_UNCLAIMED:  # Some are never waited for, as in DDP's `join`.
            with contextlib.suppress(RuntimeError, KeyError):  # Another thread released one.
                self._held.pop(next(iter(self._held))).get_future()
        work = Work(self, steps, outputs)
        self._held[id(work)] = work
        return work

    def finish_before(self, work: Work) -> None:
        """A script may wait only for its last call, and then use all the tensors again."""
        for earlier in list(self._held.values()):
            if earlier.number >= work.number:
                return
            earlier.finish()

    def release(self, work: Work) -> None:
        self._held.pop(id(work), None)
        # DDP's `join` counts the active ranks, and its C++ asks for the result after the wait.
        if work.outputs and work.outputs[0].numel() == 1:
            self._last_count = work

    def fulfil_later(self, work: Work, promise: Future[Any]) -> None:
        # A callback that runs in the thread may go on to wait for this future, as PowerSGD's do.
        if self._closed or threading.current_thread() is self._thread:
            work.fulfil(promise)
        else:
            self._promised.put((work, promise))

    def _serve(self) -> None:
        while (item := self._promised.get()) is not None:
            self._fulfil_aside(*item)
            del item  # Its tensors must not live on while the thread sleeps.

    def _fulfil_aside(self, work: Work, promise: Future[Any]) -> None:
        if work.gpu is None:
            work.fulfil(promise)
            return
        # On the default stream, the wait would hold up the rest of backward.
        if work.gpu not in self._streams:
            self._streams[work.gpu] = torch.cuda.Stream(work.gpu)  # type: ignore[no-untyped-call]
        with torch.cuda.device(work.gpu), torch.cuda.stream(self._streams[work.gpu]):
            work.fulfil(promise)

    def close(self) -> None:
        """Call it once the communicator has shut down, so that no wait blocks."""
        self._closed = True
        self._promised.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        for work in list(self._held.values()):
            with contextlib.suppress(Exception):  # Nobody asked, but the wait frees its handles.
                work.wait()
