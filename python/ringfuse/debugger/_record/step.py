"""What a step has saved, on its way to the writer."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..._rules.modes import modes
from .._format import Field


class Capture(NamedTuple):
    field: Field
    statistics: bytes
    elements: NDArray[Any] | None
    histogram: bool
    time: float | None = None


class Step:
    __slots__ = ("captures", "is_claimed", "mode", "mode_step", "number", "phase", "time")

    def __init__(self, number: int, mode: modes, mode_step: int, phase: modes) -> None:
        self.number, self.mode, self.mode_step = number, mode, mode_step
        self.phase = phase  # What the model is doing, which a script's mode need not tell.
        self.time = time.time()
        self.is_claimed = False  # Whether a framework's pass belongs to it.
        self.captures: dict[str, Capture] = {}

    def bytes(self) -> int:
        """Of memory, roughly."""
        return sum(1024 + each.field.element_bytes() for each in self.captures.values())
