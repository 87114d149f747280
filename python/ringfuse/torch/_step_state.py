"""Lets ranks find out where the others are, before they wait for each other's gradients.

A rank answers at the end of a backward pass and in `step`. Ranks whose passes reached different
optimizers would wait for each other for ever; told so, they leave the reduction to `step`. A rank
that is in `step` already goes on answering until the others have finished their passes.

A rank that has all the gradients of the only optimizer has nothing to learn at the end of its pass.
It sends its answer and goes ahead, and the others follow it.
"""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import ringfuse as rf

from .._comm.process_sets import on_regroup


class Answer(NamedTuple):
    """What one rank says."""

    scopes: Iterable[str]
    kinds: bytes  # Of the gradients that it has for those optimizers.
    sample: int = 0  # Ranks that differ in this have edited them, whether they know or not.
    in_backward: bool = False
    unreduced: bool = False
    edited: bool = False
    replaced: bool = False
    has_other_optimizers: bool = False
    went_ahead: bool = False  # It has every gradient, dense, and is reducing them.


class StepState(NamedTuple):
    """The first two are true of all ranks, and the others if they are true of any."""

    same_optimizers: bool
    same_kinds: bool
    in_backward: bool
    unreduced: bool
    edited: bool
    replaced: bool
    has_other_optimizers: bool
    went_ahead: bool


class _Conversation:
    """Of one process set. Two answers can be in flight, so two names take turns."""

    def __init__(self) -> None:
        self.answers = 0
        self.uncollected: int | None = None  # A handle.

    def next_name(self) -> str:
        self.answers += 1
        return f"optimizer.step_state.{self.answers % 2}"

    def collect_earlier(self, in_its_place: int | None = None) -> None:
        handle, self.uncollected = self.uncollected, in_its_place
        if handle is not None:
            rf.synchronize(handle)


_conversations: weakref.WeakKeyDictionary[rf.ProcessSet, _Conversation]
_conversations = weakref.WeakKeyDictionary()


def _end_conversations() -> None:
    while _conversations:
        with contextlib.suppress(rf.RingfuseError):  # The job has ended, and said why.
            _conversations.popitem()[1].collect_earlier()


on_regroup.append(_end_conversations)


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")


def _encode(answer: Answer) -> NDArray[np.int64]:
    """For a maximum, which with their negatives shows whether the first three are all equal."""
    scopes, kinds, sample, *flags = answer
    compared = _digest(" ".join(scopes).encode()), _digest(kinds), sample
    return np.array([*compared, *(-each for each in compared), *flags], np.int64)


def _decode(maxima: NDArray[np.int64]) -> StepState:
    values = maxima.tolist()
    same_scopes, same_kinds, same_sample = (values[i] == -values[i + 3] for i in range(3))
    state = StepState(same_scopes, same_kinds, *map(bool, values[6:]))
    return state if same_sample else state._replace(edited=True)


def different_optimizers() -> Exception:
    return rf.MismatchError(
        "the ranks are stepping different optimizers: every rank must wrap its optimizers in "
        "the same order, with the same parameter names, and step them in the same order"
    )


def sync_step_state(process_set: rf.ProcessSet, answer: Answer) -> StepState:
    """For an answer that `went_ahead` it does not wait, and gives this rank's own state."""
    conversation = _conversations.setdefault(process_set, _Conversation())
    values = _encode(answer)
    name = conversation.next_name()
    if answer.went_ahead:
        state = _decode(values)
        conversation.collect_earlier(
            rf.allreduce_async_(values, name=name, op=rf.Max, process_set=process_set)
        )
        return state
    state = _decode(rf.allreduce_(values, name=name, op=rf.Max, process_set=process_set))
    conversation.collect_earlier()
    if not state.same_optimizers and not state.in_backward:
        raise different_optimizers()
    return state
