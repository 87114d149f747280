"""How the debugger and the profiler see into a job, which knows nothing of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from .._core import Communicator

DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = range(5)  # As in csrc/tracing/phase_timer.h.


class PhaseRecorder(Protocol):
    def enter(self, phase: int) -> None: ...

    def end_call(self, *ends: tuple[int, float]) -> None: ...


# Each gets every new communicator, and the monotonic time at which the process set out to join.
on_init: list[Callable[[Communicator, float], None]] = []
recorder: PhaseRecorder | None = None
