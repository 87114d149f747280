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


def bulk_of(shape: Sequence[int]) -> float:
    return math.prod(shape) if len(shape) else SCALAR


class ReductionLog:
    """Listens for as long as it lives: to one process set, or to all."""

    def __init__(self, only: ProcessSet | None = None) -> None:
        self.has_gradients = False  # Whether a wrapped tape or optimizer has sent any.
        self._largest: float = 0
        reference = weakref.ref(self)

        def watch(tensors: Sequence[Any], name: object, process_set: ProcessSet, _: object) -> None:
            log = reference()
            if log is None or only not in (None, process_set) or str(name).startswith(BATCH_NORM):
                return
            if str(name).startswith(f"{GRADIENTS}."):
                log.has_gradients = True
                return
            bulks = (bulk_of(getattr(tensor, "shape", ())) for tensor in tensors)
            log._largest = max([log._largest, *bulks])

        watchers.append(watch)
        weakref.finalize(self, watchers.remove, watch)

    def take_largest(self) -> float:
        """The bulk of the script's own largest tensor since the last call, or 0 for none."""
        largest, self._largest = self._largest, 0
        return largest
