"""One optimizer's gradients on their way over the ranks.

Buckets start during backward, before a rank knows which gradients the others will have. So they
follow a plan that all ranks derived from the previous reduction. Afterwards the ranks compare what
they had, reduce what the plan left out, and plan anew if anything changed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from typing import Callable

import numpy as np
from numpy.typing import NDArray

import ringfuse as rf

from .._adapter.gradients import Reduction
from ._buckets import DENSE, MISSING, Bucket, Slot, fill_buckets
from ._layout import is_channels_last, layout_of
from ._sparse import no_entries, sparse_allreduce_async
from ._step_state import StepState

_exchanges: weakref.WeakSet[Exchange] = weakref.WeakSet()


class Exchange:
    def __init__(self, scope: str, reduction: Reduction, sparse_as_dense: bool) -> None:
        self.scope, self.reduction, self._sparse_as_dense = scope, reduction, sparse_as_dense
        self.slots: list[Slot] = []  # By name, which is the same order on every rank.
        self.buckets: list[Bucket] = []
        _exchanges.add(self)

    def forget_plan(self) -> None:
        for bucket in self.buckets:
            with contextlib.suppress(rf.RingfuseError, ValueError):  # The first error was raised.
                bucket.finish()
            for slot in bucket.slots:
                slot.bucket = None
        self.buckets = []

    def take_over(self, slots: list[Slot]) -> None:
        """Two optimizers may share a parameter, but must not both reduce it during backward."""
        mine = {id(slot.parameter) for slot in slots}
        for other in list(_exchanges):
            planned = (id(slot.parameter) for bucket in other.buckets for slot in bucket.slots)
            idle = not any(bucket.in_flight for bucket in other.buckets)
            if other is not self and idle and not mine.isdisjoint(planned):
                other.forget_plan()

    def local_kinds(self) -> bytes:
        return bytes([slot.local_kind() for slot in self.slots])

    def reduce_planned(self, reduced: set[int], state: StepState) -> None:
        """Completes the plan's buckets, and adds their parameters' ids to `reduced`."""
        for bucket in self.buckets:
            if not bucket.in_flight:
                bucket.start(self.reduction)
        self._compare_kinds(state)
        for bucket in self.buckets:
            bucket.finish()
            reduced.update([id(slot.parameter) for slot in bucket.slots])

    def reduce_unplanned(self, reduced: set[int]) -> None:
        """Reduces the gradients that are not yet in `reduced`, and brings the plan up to date."""
        late = [s for s in self.slots if s.kind != MISSING and id(s.parameter) not in reduced]
        planned = [slot for bucket in self.buckets for slot in bucket.slots]
        dense = list(filter(self._travels_dense, planned + late))
        if dense != planned:
            self._plan(dense)
        self._reduce(late, self.reduction)
        for bucket in self.buckets if dense != planned else ():
            bucket.lay_out(self.reduction)
        for slot in self.slots:
            slot.pin_gradient()
        reduced.update([id(slot.parameter) for slot in late])

    def make_equal(self, state: StepState) -> None:
        """Averages gradients that were reduced, but that ranks may since have changed unequally."""
        present = int(self._combine(np.ones(1, np.int32), "present", rf.Sum)[0])  # Not joined.
        mean = dataclasses.replace(
            self.reduction,
            op=rf.Sum,
            prescale=1.0,
            postscale=1 / present,
            compression=rf.Compression.none,
        )
        self._compare_kinds(state)
        self._reduce([slot for slot in self.slots if slot.kind != MISSING], mean)

    def _combine(self, values: NDArray[np.integer], what: str, op: int) -> NDArray[np.integer]:
        name = f"{self.scope}.{what}"
        return rf.allreduce_(values, name=name, op=op, process_set=self.reduction.process_set)

    def _compare_kinds(self, state: StepState) -> None:
        kinds = self.local_kinds()
        if not state.same_kinds:
            kinds = self._combine(np.array(list(kinds), np.int8), "parameters", rf.Max).tobytes()
        for slot, kind in zip(self.slots, kinds):
            slot.kind = kind

    def _travels_dense(self, slot: Slot) -> bool:
        return slot.kind == DENSE or (slot.kind != MISSING and self._sparse_as_dense)

    def _plan(self, slots: list[Slot]) -> None:
        """Fills buckets in the order in which backward gave the gradients."""
        self.forget_plan()
        self.take_over(slots)
        facts = [(slot.arrival, not is_channels_last(slot.parameter)) for slot in slots]
        agreed = self._combine(np.array(facts, np.int32), "plan", rf.Max).tolist()
        arrivals = {}
        for slot, (arrival, row_major) in zip(slots, agreed):
            arrivals[slot] = arrival or len(self.slots) + 1  # One that was set by hand goes last.
            slot.layout = layout_of(slot.parameter.dim(), channels_last=not row_major)
        in_order = sorted(slots, key=arrivals.__getitem__)
        self.buckets = fill_buckets(in_order, f"{self.scope}.bucket", self.reduction, lasting=True)
        for bucket in self.buckets:
            for slot in bucket.slots:
                slot.bucket = bucket

    def _reduce(self, slots: list[Slot], reduction: Reduction) -> None:
        waits: list[Callable[[], None]] = []
        dense = list(filter(self._travels_dense, slots))
        for bucket in fill_buckets(dense, f"{self.scope}.late", reduction):
            bucket.start(reduction)
            waits.append(bucket.finish)
        waits += [self._start_sparse(s, reduction) for s in slots if not self._travels_dense(s)]
        with contextlib.ExitStack() as all_of_them:  # Even if one fails, so that names come free.
            for wait in reversed(waits):
                all_of_them.callback(wait)

    def _start_sparse(self, slot: Slot, reduction: Reduction) -> Callable[[], None]:
        parameter, scale = slot.parameter, reduction.prescale * reduction.postscale
        gradient = parameter.grad
        mine = no_entries(parameter, slot.kind) if gradient is None else gradient.coalesce()
        name = f"{self.scope}.{slot.name}"
        wait = sparse_allreduce_async(mine, name, reduction.op, reduction.process_set)

        def finish() -> None:
            # A GPU adds repeated indices in any order, which would let the ranks' bits drift apart.
            total = wait().coalesce()
            parameter.grad = total if scale == 1 else total * scale

        return finish
