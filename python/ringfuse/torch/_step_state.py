"""Lets ranks find out where the others are, before they wait for each other's gradients.

A rank answers at the end of a backward pass and in `step`. Ranks whose passes reached different
optimizers would wait for each other for ever; told so, they leave the reduction to `step`. A rank
that is in `step` already goes on answering until the others have finished their passes.

In a loop that repeats, each rank knows what it should answer at the end of a pass, and all hold one
bucket back until then. A rank that has this answer starts the bucket at once, and any other only
when it has heard the rest. So if the bucket ends first, all is as before, and needs no wait.
"""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import ringfuse as rf

from .._comm.completions import ends_first
from .._comm.process_sets import communicator_of, on_regroup
from .._core import had_all_ranks
from ._history import History


class Answer(NamedTuple):
    """What one rank says."""

    scopes: tuple[str, ...]
    kinds: tuple[bytes, ...]  # Of the gradients that it has for those optimizers.
    sample: int = 0  # Ranks that differ in this have edited them, whether they know or not.
    closing: str = ""  # The scope whose last bucket closes the pass.
    in_backward: bool = False
    unreduced: bool = False
    edited: bool = False
    replaced: bool = False
    had_pass: bool = False  # Since these optimizers' last reduction.
    others_due: bool = False  # Whether other optimizers may have buckets in flight.


class StepState(NamedTuple):
    """The same on all ranks. It ends in the flags of `Answer`, which are true if so on any rank."""

    ranks: int  # That have not joined.
    answers_digest: int  # Of who said what, but for the samples.
    kinds_digest: int | None  # Of all ranks' scopes and kinds.
    same_optimizers: bool
    same_kinds: bool
    same_closing: bool
    in_backward: bool
    unreduced: bool
    edited: bool
    replaced: bool
    had_pass: bool
    others_due: bool


class _Summands(NamedTuple):
    """An answer as numbers. A digest is equal on all ranks if it is the mean."""

    ranks: int
    whole: int
    scopes: int
    kinds: int
    closing: int
    sample: int
    flags: list[bool]


class _Outcome(NamedTuple):
    answer: Answer  # This rank's.
    state: StepState


class _Conversation:
    """Of one process set. Two answers can be in flight, so two names take turns."""

    def __init__(self) -> None:
        self.answers = 0
        self.uncollected: int | None = None  # A handle.
        self.history: History[_Outcome] = History(lambda outcome: outcome.state.in_backward)
        self.disputed: set[tuple[str, ...]] = set()

    def next_name(self) -> str:
        self.answers += 1
        return f"optimizer.step_state.{self.answers % 2}"

    def collect_earlier(self, in_its_place: int | None = None) -> None:
        handle, self.uncollected = self.uncollected, in_its_place
        if handle is not None:
            rf.synchronize(handle)

    def learn(self, answer: Answer, state: StepState) -> None:
        if state.same_optimizers and not state.same_closing:
            self.disputed.add(answer.scopes)
        # A bucket that some rank has in flight must not become the closing one.
        if state.same_optimizers and state.same_closing and not state.others_due:
            self.history.add(_Outcome(answer._replace(sample=0), state))
        else:
            self.history.clear()


_conversations: weakref.WeakKeyDictionary[rf.ProcessSet, _Conversation]
_conversations = weakref.WeakKeyDictionary()


def _end_conversations() -> None:
    while _conversations:
        with contextlib.suppress(rf.RingfuseError):  # The job has ended, and said why.
            _conversations.popitem()[1].collect_earlier()


on_regroup.append(_end_conversations)


def _digest(*values: object) -> int:
    """Small enough to be summed over 32,768 ranks."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=6).digest(), "little")


def _encode(answer: Answer) -> _Summands:
    scopes, kinds, sample, closing, *flags = answer
    of_kinds = _digest(scopes, kinds)
    whole = _digest(rf.rank(), of_kinds, closing, flags)
    return _Summands(1, whole, _digest(scopes), of_kinds, _digest(closing), _digest(sample), flags)


def _decode(own: _Summands, sums: NDArray[np.int64]) -> StepState:
    ranks, whole, scopes, kinds, closing, sample, *flags = sums.tolist()
    same = scopes == ranks * own.scopes, kinds == ranks * own.kinds, closing == ranks * own.closing
    state = StepState(ranks, whole, kinds, *same, *map(bool, flags))
    return state if sample == ranks * own.sample else state._replace(edited=True)


def is_closing_disputed(process_set: rf.ProcessSet, scopes: tuple[str, ...]) -> bool:
    """Whether ranks have differed on which of these optimizers a pass reaches last."""
    conversation = _conversations.get(process_set)
    return conversation is not None and scopes in conversation.disputed


def expected_answer(process_set: rf.ProcessSet) -> Answer | None:
    """This rank's next, if the loop repeats. All ranks' have the same scopes and closing."""
    conversation = _conversations.get(process_set)
    expected = None if conversation is None else conversation.history.expected
    return None if expected is None else expected.answer


def sync_step_state(
    process_set: rf.ProcessSet, answer: Answer, closing_bucket: int | None = None
) -> StepState:
    """`closing_bucket` is its handle, if the answer is the expected one."""
    conversation = _conversations.setdefault(process_set, _Conversation())
    own, name, expected = _encode(answer), conversation.next_name(), conversation.history.expected
    sums = np.array([*own[:-1], *own.flags], np.int64)
    if closing_bucket is None or expected is None:
        state = _decode(own, rf.allreduce_(sums, name=name, op=rf.Sum, process_set=process_set))
        conversation.collect_earlier()
    else:
        handle = rf.allreduce_async_(sums, name=name, op=rf.Sum, process_set=process_set)
        conversation.collect_earlier(handle)
        communicator = communicator_of(process_set)
        if ends_first(communicator, closing_bucket, handle) and had_all_ranks(closing_bucket):
            state = expected.state
        else:
            conversation.collect_earlier()
            state = _decode(own, sums)
    conversation.learn(answer, state)
    if not state.same_optimizers and not state.in_backward:
        raise rf.MismatchError(
            "the ranks are stepping different optimizers: every rank must wrap its optimizers in "
            "the same order, with the same parameter names, and step them in the same order. "
            "After passes that reached different optimizers, zero_grad() counts as a step"
        )
    return state
