"""One optimizer's gradients on their way over the ranks.

Buckets start during backward, before a rank knows which gradients the others will have. So they
follow a plan for the gradients that all ranks expect. Afterwards the ranks compare what they had,
and reduce what the plan left out. They remember what they have agreed on, so a loop that repeats
needs no exchange for either.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from typing import Callable, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

import ringfuse as rf

from .._adapter.gradients import Reduction
from .._comm.arrays import library_of
from .._core import whole_digest
from ._buckets import DENSE, MISSING, Bucket, Slot, fill_buckets
from ._history import LENGTH, History
from ._layout import in_memory_order, is_channels_last, layout_of
from ._sparse import no_entries, sparse_allreduce_async
from ._step_state import StepState

K = TypeVar("K")
V = TypeVar("V")

_exchanges: weakref.WeakSet[Exchange] = weakref.WeakSet()


@dataclasses.dataclass(eq=False)
class _Plan:
    layouts: dict[Slot, torch.memory_format]  # In the order in which backward gave the gradients.

    def set_layouts(self) -> None:
        for slot, layout in self.layouts.items():
            slot.layout = layout


def _remembered(memory: dict[K, V], key: K, agree: Callable[[], V]) -> V:
    """All ranks forget the same entry, and so `agree` at the same times."""
    memory[key] = value = memory.pop(key) if key in memory else agree()
    if len(memory) > LENGTH:
        del memory[next(iter(memory))]
    return value


def _bounds_of_digest(slot: Slot) -> tuple[int, int]:
    """It and its negative, whose maxima over the ranks cancel only if all have the same."""
    gradient = slot.parameter.grad
    if gradient is None or gradient.is_sparse:
        return 1, 0
    values = in_memory_order(gradient.detach(), slot.layout).contiguous().view(-1)
    digest = whole_digest(library_of(values).export(values)) >> 1
    return digest, -digest


class Exchange:
    def __init__(self, scope: str, reduction: Reduction, sparse_as_dense: bool) -> None:
        self.scope, self.reduction, self._sparse_as_dense = scope, reduction, sparse_as_dense
        self.slots: list[Slot] = []  # By name, which is the same order on every rank.
        self.buckets: list[Bucket] = []
        self._plan: _Plan | None = None  # If the buckets hold all of it.
        self._plans: dict[tuple[Slot, ...], _Plan] = {}  # By the dense gradients.
        self._history: History[_Plan] = History()
        self._kinds: dict[int, bytes] = {}  # Over all ranks, by `StepState.kinds_digest`.
        _exchanges.add(self)

    def set_slots(self, slots: list[Slot]) -> None:
        if slots == self.slots:  # A new order of the groups may be this rank's alone.
            return
        self.slots = slots
        self._forget_agreements()
        self._take_over([slot for slot in slots if slot.bucket is None])

    def start_afresh(self) -> None:
        self._drop_buckets()
        self._forget_agreements()

    def _forget_agreements(self) -> None:
        """On all ranks between the same two reductions, or some would ask and others not answer."""
        self._plans.clear()
        self._history.clear()
        self._kinds.clear()

    def _drop_buckets(self) -> None:
        for bucket in self.buckets:
            with contextlib.suppress(rf.RingfuseError, ValueError):  # The first error was raised.
                bucket.finish()
            for slot in bucket.slots:
                slot.bucket = None
        self.buckets, self._plan = [], None

    def _take_over(self, slots: list[Slot]) -> None:
        """Two optimizers may share a parameter, but must not both reduce it during backward."""
        mine = {id(slot.parameter) for slot in slots}
        for other in list(_exchanges):
            planned = [slot for bucket in other.buckets for slot in bucket.slots]
            kept = [slot for slot in planned if id(slot.parameter) not in mine]
            idle = not any(bucket.in_flight for bucket in other.buckets)
            if other is not self and idle and len(kept) < len(planned):
                other._refill_buckets(kept)

    def _refill_buckets(self, slots: list[Slot]) -> None:
        self._drop_buckets()
        self.buckets = fill_buckets(slots, f"{self.scope}.bucket", self.reduction, lasting=True)
        for bucket in self.buckets:
            for slot in bucket.slots:
                slot.bucket = bucket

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
        """Reduces the gradients that are not yet in `reduced`."""
        late = [s for s in self.slots if s.kind != MISSING and id(s.parameter) not in reduced]
        own = (s for s in self.slots if s.bucket is not None or id(s.parameter) not in reduced)
        dense = tuple(filter(self._travels_dense, own))
        plan = _remembered(self._plans, dense, lambda: self._agree_on_plan(dense))
        self._history.add(plan)
        if late:
            plan.set_layouts()
            self._reduce(late, self.reduction)
            reduced.update([id(slot.parameter) for slot in late])

    def prepare_next(self) -> None:
        """Fills the buckets for the next reduction, once all optimizers have finished this one."""
        plan = self._history.expected
        if plan is not None and plan is not self._plan:
            plan.set_layouts()
            self._refill_buckets(list(plan.layouts))
            self._plan = plan
            self._take_over(list(plan.layouts))
            for bucket in self.buckets if plan is self._history.latest else ():
                bucket.lay_out(self.reduction)
        for slot in self.slots:
            slot.pin_gradient()

    def make_equal(self, state: StepState) -> None:
        """Averages gradients that were reduced, but that ranks may since have changed unequally."""
        mean = dataclasses.replace(
            self.reduction,
            op=rf.Sum,
            prescale=1.0,
            postscale=1 / state.ranks,
            compression=rf.Compression.none,
        )
        self._compare_kinds(state)
        present = [slot for slot in self.slots if slot.kind != MISSING]
        equal = self._found_equal([s for s in present if s.kind == DENSE and s.parameter.is_cpu])
        self._reduce([slot for slot in present if slot not in equal], mean)

    def _found_equal(self, slots: list[Slot]) -> set[Slot]:
        """Clipping keeps gradients equal, and reading one costs less than sending it."""
        if not slots:
            return set()
        bounds = np.array(list(map(_bounds_of_digest, slots)), np.int64)
        agreed = zip(slots, self._maxima(bounds, "digests").tolist())
        return {slot for slot, (highest, minus_lowest) in agreed if highest == -minus_lowest}

    def _maxima(self, values: NDArray[np.integer], what: str) -> NDArray[np.integer]:
        name = f"{self.scope}.{what}"
        return rf.allreduce_(values, name=name, op=rf.Max, process_set=self.reduction.process_set)

    def _compare_kinds(self, state: StepState) -> None:
        def agree() -> bytes:
            own = self.local_kinds()
            if state.same_kinds:
                return own
            return self._maxima(np.array(list(own), np.int8), "parameters").tobytes()

        digest = state.kinds_digest
        kinds = agree() if digest is None else _remembered(self._kinds, digest, agree)
        for slot, kind in zip(self.slots, kinds):
            slot.kind = kind

    def _travels_dense(self, slot: Slot) -> bool:
        return slot.kind == DENSE or (slot.kind != MISSING and self._sparse_as_dense)

    def _agree_on_plan(self, slots: tuple[Slot, ...]) -> _Plan:
        if not slots:
            return _Plan({})
        own = [(slot.arrival, not is_channels_last(slot.parameter)) for slot in slots]
        agreed = dict(zip(slots, self._maxima(np.array(own, np.int32), "plan").tolist()))
        # One that was set by hand has not arrived, and goes last.
        in_order = sorted(slots, key=lambda slot: agreed[slot][0] or len(self.slots) + 1)
        return _Plan({s: layout_of(s.parameter.dim(), not agreed[s][1]) for s in in_order})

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
