"""Tells an adapter what has been reduced lately, by the script itself or by Ringfuse for it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

from .._comm.operations import watchers
from .._comm.process_sets import ProcessSet
from .names import BATCH_NORM, GRADIENTS

SCALAR = 0.5  # The bulk of a tensor with no dimensions, such as a loss.
_logs: weakref.WeakSet[ReductionLog] = weakref.WeakSet()


def bulk_of(shape: Sequence[int]) -> float:
    return math.prod(shape) if len(shape) else SCALAR


def note_reduction(tensors: Sequence[Any], name: object, process_set: ProcessSet) -> None:
    """For a call that a compiler makes, whose tensors the other watchers cannot read."""
    for log in list(_logs):
        log.note(tensors, name, process_set)


class ReductionLog:
    """Listens for as long as it lives: to one process set, or to all."""

    def __init__(self, only: ProcessSet | None = None) -> None:
        self.has_gradients = False  # Whether a wrapped tape or optimizer has sent any.
        self._largest: float = 0
        self._only = only
        reference = weakref.ref(self)

        def watch(tensors: Sequence[Any], name: object, process_set: ProcessSet, _: object) -> None:
            if log := reference():
                log.note(tensors, name, process_set)

        _logs.add(self)
        watchers.append(watch)
        weakref.finalize(self, watchers.remove, watch)

    def note(self, tensors: Sequence[Any], name: object, process_set: ProcessSet) -> None:
        if self._only not in (None, process_set) or str(name).startswith(BATCH_NORM):
            return
        if str(name).startswith(f"{GRADIENTS}."):
            self.has_gradients = True
            return
        bulks = (bulk_of(getattr(tensor, "shape", ())) for tensor in tensors)
        self._largest = max([self._largest, *bulks])

    def take_largest(self) -> float:
        """The bulk of the script's own largest tensor since the last call, or 0 for none."""
        largest, self._largest = self._largest, 0
        return largest
