"""Decides when an optimizer's gradients are reduced.

That is at the end of backward, as in DDP, so that whatever reads gradients before `step` finds
them reduced. `synchronize` makes up for anything that has happened otherwise.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from typing import Callable

import torch
from torch import Tensor

import ringfuse as rf

from .._adapter.gradients import Reduction, is_shared
from .._comm.arrays import library_of
from .._comm.process_sets import call_on_reset, on_regroup
from .._core import sample_digest
from . import _totals
from ._backward import call_after_hooks, call_at_end, current_task
from ._buckets import MISSING, Bucket, Slot
from ._exchange import Exchange
from ._step_state import Answer, StepState, expected_answer, is_closing_disputed, sync_step_state

_reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()
_reached: weakref.WeakSet[Reducer] = weakref.WeakSet()  # By the backward pass that is running.
_fillings = itertools.count(1)  # Of buckets.
_may_be_replaced = False  # Whether one of several optimizers has taken up parameters since a pass.


def _collect_replaced() -> None:
    """An old optimizer that only a cycle holds must go at the same point on every rank."""
    global _may_be_replaced
    if _may_be_replaced:
        _may_be_replaced = False
        gc.collect()


class Reducer:
    """Hooks refer to it weakly, so it stops with the optimizer that owns it."""

    def __init__(
        self,
        scope: str,
        reduction: Reduction,
        sparse_as_dense: bool,
        passes_per_step: int,
        list_parameters: Callable[[], list[Tensor]],
        name_parameters: Callable[[], dict[Tensor, str]],
    ) -> None:
        self.passes_per_step = passes_per_step
        self._exchange = Exchange(scope, reduction, sparse_as_dense)
        self._process_set, self._sums = reduction.process_set, reduction.op == rf.Sum
        self._list_parameters, self._name_parameters = list_parameters, name_parameters
        self._slots: dict[int, Slot] = {}  # By the parameter's id.
        self._task = -1  # The autograd task that last gave a gradient.
        self._arrivals = 0  # In this pass.
        self._passes = 0  # Those that have ended since the last reduction.
        self._due = False  # Whether a pass that ends in a reduction has begun.
        # Each gradient and its version after a reduction, until the next step or pass.
        self._results: list[tuple[Tensor, Tensor | None, int]] | None = None
        self.synchronized = False
        self._latest_filling = 0
        _reducers.add(self)
        call_on_reset(self._drop_passes)
        weakref.finalize(self, _unhook, self._slots).atexit = False

    def track_parameters(self) -> None:
        """Follows the parameter groups, which the program may change at any time."""
        global _may_be_replaced
        if not is_shared(self._process_set):
            return
        if list(map(id, self._list_parameters())) == list(self._slots):
            return
        known = dict(self._slots)
        self._slots.clear()
        for parameter, name in self._name_parameters().items():
            slot = known.pop(id(parameter), None) or self._watch(name, parameter)
            self._slots[id(parameter)] = slot
        _unhook(known)
        _may_be_replaced |= len(_reducers) > 1
        for slot in known.values():
            slot.kind = MISSING
        self._exchange.set_slots(sorted(self._slots.values(), key=lambda slot: slot.name))

    def _watch(self, name: str, parameter: Tensor) -> Slot:
        slot, reference = Slot(name, parameter), weakref.ref(self)

        def hook(parameter: Tensor) -> None:
            if _may_be_replaced:
                _collect_replaced()
            reducer = reference()
            if reducer is not None:
                reducer._on_gradient(parameter)

        # A lazy parameter refuses most calls, but keeps a hook when it gets its shape.
        with torch._C.DisableTorchFunctionSubclass():
            if parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex()):
                trainable = parameter.requires_grad  # A frozen one keeps a hook, but takes none.
                parameter.requires_grad = True
                slot.hook = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
                parameter.requires_grad = trainable
        return slot

    def _on_gradient(self, parameter: Tensor) -> None:
        if current_task() != self._task and not self._enter_task():
            return
        if self._sums:
            _totals.keep_share(parameter, added_to=True)
        slot = self._slots[id(parameter)]
        bucket = slot.bucket
        if bucket is not None and bucket.in_flight:
            slot.repeats = True
            raise RuntimeError(
                f"backward added to the gradient of {slot.name} while it was being reduced. If an "
                "earlier pass failed, call the optimizer's zero_grad() before the next; otherwise "
                "raise backward_passes_per_step"
            )
        if slot.arrival:
            slot.repeats = True
            return
        self._arrivals += 1
        slot.arrival = self._arrivals
        if bucket is not None and self._due and not slot.repeats:
            if parameter.is_cuda:
                bucket.note_stream(parameter)
            bucket.awaited -= 1
            if bucket.awaited == 0 and not any(member.repeats for member in bucket.slots):
                call_after_hooks(parameter, lambda: self._on_filled(bucket))

    def _on_filled(self, bucket: Bucket) -> None:
        self._latest_filling = next(_fillings)
        if bucket not in self._exchange.buckets[-1:] or bucket is not self._closing_bucket():
            self._start(bucket)

    def _closing_bucket(self) -> Bucket | None:
        """The one that is held back until the pass ends, if that is one of this optimizer's."""
        expected, exchange = expected_answer(self._process_set), self._exchange
        closes = expected is not None and expected.closing == exchange.scope
        return exchange.buckets[-1] if closes and exchange.buckets else None

    def _start(self, bucket: Bucket) -> int:
        self._keep_shares(bucket.slots)
        return bucket.start(self._exchange.reduction)

    def _enter_task(self) -> bool:
        if not is_shared(self._process_set):
            return False
        self._task = current_task()
        if self not in _reached:
            _reached.add(self)
            self._arrivals, self._results, self.synchronized = 0, None, False
            self._due = self._passes + 1 >= self.passes_per_step
            for slot in self._slots.values():
                slot.arrival = 0
            for bucket in self._exchange.buckets:
                bucket.awaited = len(bucket.slots)
        call_at_end(_end_pass)
        return True

    def _keep_shares(self, slots: list[Slot]) -> None:
        if self._sums:
            for slot in slots:
                _totals.keep_share(slot.parameter, added_to=False)

    def _keep_all_shares(self, state: StepState) -> None:
        slots = self._exchange.slots
        if self._sums and not (self._due or self._passes or self._results is not None):
            # They may be new, and set through `.data`, unless something speaks against that.
            set_by_hand = (None,) if state.had_pass else (None, self._exchange.scope)
            slots = [
                s for s in slots if _totals.reducer_of_untouched(s.parameter) not in set_by_hand
            ]
        self._keep_shares(slots)

    def _mark_totals(self, copies: int) -> None:
        if self._sums:
            for slot in self._exchange.slots:
                _totals.mark(slot.parameter, copies, self._exchange.scope)

    def _edited(self) -> bool:
        return any(
            parameter.grad is not gradient
            or (gradient is not None and gradient._version != version)
            for parameter, gradient, version in self._results or ()
        )

    def _replaced_a_sum(self) -> bool:
        """After `synchronize`, another tensor may be an edit of the sum or a new gradient."""
        return (self._sums and self.synchronized) and any(
            parameter.grad is not gradient and parameter.grad is not None
            for parameter, gradient, _ in self._results or ()
        )

    def _sample(self) -> int:
        """An edit through `.data` changes no version."""
        gradients = [slot.parameter.grad for slot in self._exchange.slots if self._results]
        dense = [
            each for each in gradients if each is not None and each.is_cpu and not each.is_sparse
        ]
        return sample_digest(dense, lambda tensor: library_of(tensor).export(tensor))

    def _sync_step(self, until_reduced: bool) -> None:
        """Syncs the step's state with the other ranks, and does what that shows to be needed."""
        while True:
            self.track_parameters()
            answer = Answer(
                (self._exchange.scope,),
                (self._exchange.local_kinds(),),
                self._sample(),
                unreduced=self._results is None,
                edited=self._edited(),
                replaced=self._replaced_a_sum(),
                had_pass=self._due or self._passes > 0,
                others_due=_are_others_due([self]),
            )
            answers = sync_step_state(self._process_set, answer)
            if not answers.same_optimizers:
                continue
            if answers.replaced:
                raise ValueError(
                    "a gradient was replaced after synchronize(), and with op=Sum that is "
                    "ambiguous. If it is an edit of the sum, step within skip_synchronize(); if it "
                    "is a new gradient, call the optimizer's zero_grad() before you set it"
                )
            if answers.unreduced:
                _reduce_with_sharers([self], answers)
            elif answers.edited:
                self._exchange.make_equal(answers)
                self._note_results()
            if until_reduced or not answers.in_backward:
                return

    def synchronize(self) -> None:
        """Leaves every rank with the same, reduced gradients."""
        if is_shared(self._process_set):
            self._sync_step(until_reduced=False)
        self.synchronized = True

    def expect_new_gradients(self) -> None:
        self._results, self.synchronized = None, False

    def _note_results(self) -> None:
        parameters = [slot.parameter for slot in self._exchange.slots]
        self._results = [(p, p.grad, 0 if p.grad is None else p.grad._version) for p in parameters]

    def finish_passes(self) -> None:
        """Reduces what backward has accumulated since the last reduction, if anything."""
        if (self._due or self._passes) and is_shared(self._process_set):
            self._sync_step(until_reduced=True)

    def restart(self, gradients_dropped: bool = False) -> None:
        """Counts passes from 0. A reduction that the other ranks may have begun ends first."""
        if self._due:
            self.finish_passes()
        _reached.discard(self)
        self._passes, self._due, self.synchronized = 0, False, False
        if gradients_dropped:
            self._results = None
            self._mark_totals(0)

    def _start_afresh(self) -> None:
        self._exchange.start_afresh()
        self._due = False
        _reached.discard(self)

    def stepped(self) -> None:
        self.restart()
        self._results = None
        for slot in self._exchange.slots if self._sums else ():
            _totals.note_gradient(slot.parameter)

    def _drop_passes(self) -> None:
        self.restart(gradients_dropped=True)
        for parameter in self._list_parameters():
            parameter.grad = None


def _start_all_afresh() -> None:
    """A rank that joined or left has missed reductions, so its plans may not be the others'."""
    for reducer in list(_reducers):
        reducer._start_afresh()


on_regroup.append(_start_all_afresh)


def _unhook(slots: dict[int, Slot]) -> None:
    for slot in slots.values():
        if slot.hook is not None:
            slot.hook.remove()


def _end_pass() -> None:
    reached = list(_reached)
    _reached.clear()
    for reducer in reached:
        reducer._passes += 1
    due = sorted(
        (reducer for reducer in reached if reducer._due),
        key=lambda reducer: (reducer._process_set.process_set_id, reducer._exchange.scope),
    )
    for process_set, members in itertools.groupby(due, lambda reducer: reducer._process_set):
        reducers = list(members)
        answers = _sync_after_pass(process_set, reducers)
        if answers.same_optimizers:
            _reduce_with_sharers(reducers, answers)


def _others(reducers: list[Reducer]) -> list[Reducer]:
    process_set = reducers[0]._process_set
    return [r for r in _reducers if r._process_set is process_set and r not in reducers]


def _are_others_due(reducers: list[Reducer]) -> bool:
    return any(other._due for other in _others(reducers))


def _sync_after_pass(process_set: rf.ProcessSet, reducers: list[Reducer]) -> StepState:
    for reducer in reducers:
        reducer.track_parameters()
    scopes = tuple(reducer._exchange.scope for reducer in reducers)
    closers = [reducer for reducer in reducers if reducer._exchange.buckets] or reducers
    if is_closing_disputed(process_set, scopes):
        last = closers[0]
    else:
        last = max(closers, key=lambda reducer: reducer._latest_filling)
    answer = Answer(
        scopes,
        tuple(reducer._exchange.local_kinds() for reducer in reducers),
        closing=last._exchange.scope,
        in_backward=True,
        unreduced=True,
        had_pass=True,
        others_due=_are_others_due(reducers),
    )
    bucket = last._closing_bucket()
    if bucket is None or bucket.in_flight or answer != expected_answer(process_set):
        return sync_step_state(process_set, answer)
    return sync_step_state(process_set, answer, last._start(bucket))


def _reduce_with_sharers(reducers: list[Reducer], state: StepState) -> None:
    """On some rank, a shared parameter may be in flight in a bucket of its other optimizer's."""
    if state.others_due:
        _collect_replaced()
        reducers = list(reducers)
        for member in reducers:  # It grows.
            own = member._slots.keys()
            reducers += [other for other in _others(reducers) if not own.isdisjoint(other._slots)]
        reducers.sort(key=lambda reducer: reducer._exchange.scope)
        state = state._replace(same_kinds=False, kinds_digest=None)
    _reduce(reducers, state)


def _reduce(reducers: list[Reducer], state: StepState) -> None:
    """Reduces each gradient once, however many of the optimizers have its parameter."""
    reduced: set[int] = set()
    try:
        for reducer in reducers:
            reducer._keep_all_shares(state)
        for reducer in reducers:
            reducer._exchange.reduce_planned(reduced, state)
        for reducer in reducers:
            reducer._exchange.reduce_unplanned(reduced)
        for reducer in reducers:
            reducer._exchange.prepare_next()
    except Exception:
        for reducer in reducers:
            reducer._exchange.start_afresh()
        raise
    finally:
        for reducer in reducers:
            _reached.discard(reducer)
            reducer._passes, reducer._due = 0, False
    for reducer in reducers:
        reducer._mark_totals(reducer._process_set.size() or 0)
        reducer._note_results()
