"""Lets ranks find out where the others are, before they wait for each other's gradients.

A rank answers at the end of a backward pass and in `step`. Ranks whose passes reached different
optimizers would wait for each other for ever; told so, they leave the reduction to `step`. A rank
that is in `step` already goes on answering until the others have finished their passes.

In a loop that repeats, all ranks expect the same answer at the end of a pass, and hold one bucket
back until then. A rank that has this answer starts the bucket at once, and any other only when it
has heard the rest. So if the bucket ends first, the answers are all equal, and need no wait.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import ringfuse as rf

from .._comm.completions import ends_first
from .._comm.process_sets import communicator_of, on_regroup

_REMEMBERED_ANSWERS = 128


class Answer(NamedTuple):
    """What one rank says."""

    scopes: tuple[str, ...]
    kinds: bytes  # Of the gradients that it has for those optimizers.
    sample: int = 0  # Ranks that differ in this have edited them, whether they know or not.
    closing: str = ""  # The scope whose last bucket closes the pass.
    in_backward: bool = False
    unreduced: bool = False
    edited: bool = False
    replaced: bool = False
    had_pass: bool = False  # Since these optimizers' last reduction.
    others_due: bool = False  # Whether other optimizers may have buckets in flight.


class StepState(NamedTuple):
    """The first three are true of all ranks, and the others if they are true of any."""

    unanimous: bool
    same_optimizers: bool
    same_kinds: bool
    in_backward: bool
    unreduced: bool
    edited: bool
    replaced: bool
    had_pass: bool
    others_due: bool


class _Conversation:
    """Of one process set. Two answers can be in flight, so two names take turns."""

    def __init__(self) -> None:
        self.answers = 0
        self.uncollected: int | None = None  # A handle.
        self._past: collections.deque[Answer] = collections.deque(maxlen=_REMEMBERED_ANSWERS)
        self._period = 1

    @property
    def expected(self) -> Answer | None:
        """The next answer, if the loop repeats. It is the same on all ranks."""
        return self._past[-self._period] if self._past else None

    def next_name(self) -> str:
        self.answers += 1
        return f"optimizer.step_state.{self.answers % 2}"

    def collect_earlier(self, in_its_place: int | None = None) -> None:
        handle, self.uncollected = self.uncollected, in_its_place
        if handle is not None:
            rf.synchronize(handle)

    def learn(self, answer: Answer, state: StepState) -> None:
        if not state.unanimous or state.others_due:
            self._past.clear()  # A bucket that some rank has in flight must not become the closing.
            return
        answer = answer._replace(sample=0)
        was_expected = answer == self.expected
        self._past.append(answer)
        if not was_expected:
            self._period = _period_of(list(self._past))


def _period_of(answers: list[Answer]) -> int:
    """The one by which the latest answers have repeated for longest, or else the latest pass's."""

    def repeats(period: int) -> int:
        pairs = zip(reversed(answers), reversed(answers[:-period]))
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    return max(range(1, len(answers) + 1), key=lambda p: (repeats(p), answers[-p].in_backward))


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
    """For a maximum, which with their negatives shows whether the first four are all equal."""
    scopes, kinds, sample, closing, *flags = answer
    of_scopes, of_kinds = _digest(" ".join(scopes).encode()), _digest(kinds)
    whole = _digest(repr((of_scopes, of_kinds, sample, closing, flags)).encode())
    compared = whole, of_scopes, of_kinds, sample
    return np.array([*compared, *(-each for each in compared), *flags], np.int64)


def _decode(maxima: NDArray[np.int64]) -> StepState:
    values = maxima.tolist()
    *same, same_sample = (values[i] == -values[i + 4] for i in range(4))
    state = StepState(*same, *map(bool, values[8:]))
    return state if same_sample else state._replace(edited=True)


def expected_answer(process_set: rf.ProcessSet) -> Answer | None:
    conversation = _conversations.get(process_set)
    return None if conversation is None else conversation.expected


def sync_step_state(
    process_set: rf.ProcessSet, answer: Answer, closing_bucket: int | None = None
) -> StepState:
    """`closing_bucket` is its handle, if the answer is the expected one."""
    conversation = _conversations.setdefault(process_set, _Conversation())
    values, name = _encode(answer), conversation.next_name()
    if closing_bucket is None:
        state = _decode(rf.allreduce_(values, name=name, op=rf.Max, process_set=process_set))
        conversation.collect_earlier()
    else:
        state = _decode(values)
        handle = rf.allreduce_async_(values, name=name, op=rf.Max, process_set=process_set)
        conversation.collect_earlier(handle)
        if not ends_first(communicator_of(process_set), closing_bucket, handle):
            conversation.collect_earlier()
            state = _decode(values)
    conversation.learn(answer, state)
    if not state.same_optimizers and not state.in_backward:
        raise rf.MismatchError(
            "the ranks are stepping different optimizers: every rank must wrap its optimizers in "
            "the same order, with the same parameter names, and step them in the same order. "
            "After passes that reached different optimizers, zero_grad() counts as a step"
        )
    return state
