"""Operations in flight, as torch's `Work` and `Future`."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ..._base.threads import in_thread
from ..._core import RingfuseError, poll, synchronize
from .aliasing import extent_of, may_overlap, share_memory

_MOST_UNCLAIMED = 1024
_POLL_SECONDS = 0.001


class Step(NamedTuple):
    """An operation in flight, and what then puts its output where torch wants it."""

    handle: int | None  # None if it is over.
    copy_out: Callable[[], None] | None = None
    take: Callable[[Any], None] | None = None  # It gets the operation's result.


def _handle_of_stream(gpu: Any) -> int:
    """The current one's, without the microseconds that a `Stream` takes to make."""
    return torch._C._cuda_getCurrentRawStream(gpu.index)


class Work(dist.Work):
    """Whichever thread waits first drives the steps, and writes their outputs."""

    inputs: Sequence[Tensor] = ()
    is_collective = False
    sender: int | None = None
    extent = 0, 0  # Of a message's tensor.
    synchronize_step: Callable[[int], Any] = staticmethod(synchronize)
    on_end: Callable[[], None] | None = None
    _error: Exception | None = None
    _future: Future[Any] | None = None
    _written: Any = None  # On a GPU, the event after which the outputs are ready.
    _written_on = 0  # The stream that has waited already.

    def __init__(self, tracker: Tracker, steps: list[Step], outputs: list[Tensor]) -> None:
        super().__init__()
        self._tracker, self.steps, self.outputs = tracker, steps, outputs
        self._finishing = threading.Lock()
        self.gpu = outputs[0].device if outputs and outputs[0].is_cuda else None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self.completes_by(time.monotonic() + timeout.total_seconds()):
            raise RingfuseError(f"the operation is still running after {timeout}")
        if self.is_collective:
            for earlier in self._tracker.earlier_than(self):
                earlier.finish()
        with self._finishing:
            self._finish()
        self._tracker.release(self)
        if self._error is not None:
            raise self._error
        if self._written is not None and self._written_on != _handle_of_stream(self.gpu):
            torch.cuda.current_stream(self.gpu).wait_event(self._written)
        return True

    def completes_by(self, deadline: float) -> bool:
        began = time.monotonic()
        while not self.is_completed():
            if (now := time.monotonic()) > deadline:
                return False
            time.sleep(min((now - began) / 16, _POLL_SECONDS))
        return True

    def finish(self) -> None:
        """Waits, and keeps an error for `wait`."""
        with self._finishing:
            self._finish()

    def _finish(self) -> None:
        if not self.steps:
            return
        while self.steps:  # A KeyboardInterrupt leaves the rest for the next wait.
            handle, copy_out, take = self.steps[0]
            try:
                result = handle and self.synchronize_step(handle)
                if copy_out is not None:
                    copy_out()
                if take is not None:
                    take(result)
            except Exception as error:
                self._error = self._error or error
            del self.steps[0]
        self._tracker.pending.pop(id(self), None)
        self._tracker.staged.pop(id(self), None)
        if self.gpu is not None:
            self._written = torch.cuda.current_stream(self.gpu).record_event()
            self._written_on = _handle_of_stream(self.gpu)
        if self.on_end is not None:
            self.on_end()

    def _try_to_finish(self) -> bool:
        if not self._finishing.acquire(blocking=False):
            return False
        try:
            if not all(poll(step.handle) for step in self.steps if step.handle):
                return False
            self._finish()
            return True
        finally:
            self._finishing.release()

    def is_completed(self) -> bool:
        earlier = self._tracker.earlier_than(self) if self.is_collective else []
        if not all(work._try_to_finish() for work in (*earlier, self)):
            return False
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

    def source_rank(self) -> int:
        self.wait()
        return -1 if self.sender is None else self.sender

    _source_rank = source_rank

    def get_future(self) -> Future[Any]:
        if self._future is None:
            promise: Future[Any] = Future(devices=None if self.gpu is None else [self.gpu])
            # C++ takes `set_exception` for a value, but a callback that raises for an error.
            self._future = promise.then(Future.value)
            if self.steps:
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


class Finished(Work):
    """Stands for each call that was over when it returned."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class Tracker:
    """Keeps a group's calls in order, and completes their futures in a thread."""

    def __init__(self) -> None:
        self.pending: dict[int, Work] = {}  # The oldest first.
        # Those collectives whose tensors the core does not know of, or does not order calls on.
        self.staged: dict[int, Work] = {}
        # Older torch may hold a work without its Python half, which must not die before the wait.
        self._held: dict[int, Work] = {}
        self._last_count: Work | None = None
        self._promised: queue.SimpleQueue[tuple[Work, Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="ringfuse-futures", daemon=True)
        self._streams: dict[torch.device, Any] = {}
        self._closed = False
        self._thread.start()

    def track(
        self, steps: list[Step], inputs: list[Tensor], outputs: list[Tensor], is_collective: bool
    ) -> Work:
        if len(self._held) >= _MOST_UNCLAIMED:  # Some are never waited for, as in DDP's `join`.
            with contextlib.suppress(RuntimeError, KeyError):  # Another thread released one.
                self._let_go(self._held.pop(next(iter(self._held))))
        work = Work(self, steps, outputs)
        work.inputs, work.is_collective = inputs, is_collective
        self._held[id(work)] = self.pending[id(work)] = work
        if is_collective and any(step.copy_out or step.take for step in steps):
            self.staged[id(work)] = work
        return work

    def _let_go(self, work: Work) -> None:
        if work.is_collective:
            work.get_future()
        elif not work.is_completed():
            self._held[id(work)] = work

    def collectives(self) -> list[Work]:
        return [work for work in list(self.pending.values()) if work.is_collective]

    def finish_collectives(self) -> None:
        for work in self.collectives():
            work.finish()

    def messages_on(self, tensor: Tensor) -> list[Work]:
        """The core would make a call wait for these, whose peers may be waiting for that call."""
        begin, end = extent_of(tensor)
        return [
            work
            for work in list(self.pending.values())
            if work.extent[0] < end
            and begin < work.extent[1]
            and share_memory(tensor, work.inputs[0])
        ]

    def finish_receives_on(self, tensors: Sequence[Tensor]) -> None:
        """The core does not know the tensor of one that goes through a copy."""
        for tensor in tensors:
            for work in self.messages_on(tensor):
                if work.outputs:
                    work.finish()

    def earlier_than(self, work: Work) -> list[Work]:
        """A script may wait only for its last collective, and then use all the tensors."""
        works = self.collectives() if len(self.pending) > 1 else []
        return works[: works.index(work)] if work in works else []

    def finish_users_of(self, tensors: Sequence[Tensor], staged_only: bool) -> None:
        """Waits for the collectives whose effect on these tensors must come first."""
        works = list(self.staged.values()) if staged_only else self.collectives()
        extents = list(map(extent_of, tensors)) if works else []
        for work in works:
            used = [*work.outputs, *work.inputs] if staged_only else work.outputs
            if may_overlap(extents, used):
                for each in (*self.earlier_than(work), work):
                    each.finish()

    def release(self, work: Work) -> None:
        self._held.pop(id(work), None)
        # DDP's `join` counts the active ranks, and its C++ asks for the result after the wait.
        if work.is_collective and work.outputs and work.outputs[0].numel() == 1:
            self._last_count = work

    def fulfil_later(self, work: Work, promise: Future[Any]) -> None:
        # A callback that runs in the thread may go on to wait for this future, as PowerSGD's do.
        if self._closed or threading.current_thread() is self._thread:
            work.fulfil(promise)
        elif work.is_collective:
            self._promised.put((work, promise))
        else:  # A message has no place in any order, and may be long in coming.
            in_thread(self._fulfil_aside, work, promise)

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
