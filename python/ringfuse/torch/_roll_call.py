"""Lets ranks find out where the others are, before they wait for each other's gradients.

A rank answers at the end of a backward pass and in `step`. Ranks whose passes reached different
optimizers would wait for each other for ever; told so, they leave the reduction to `step`. A rank
that is in `step` already goes on answering until the others have finished their passes.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

import ringfuse as rf


class Answers(NamedTuple):
    same_optimizers: bool  # On all ranks. The others are true if they are on any rank.
    in_backward: bool
    unreduced: bool
    edited: bool


def roll_call(
    process_set: rf.ProcessSet,
    scopes: Iterable[str],
    *,
    in_backward: bool,
    unreduced: bool,
    edited: bool = False,
) -> Answers:
    digest = zlib.crc32(" ".join(scopes).encode())
    answer = np.array([digest, -digest, in_backward, unreduced, edited], np.int64)
    rf.allreduce_(answer, name="optimizer.roll_call", op=rf.Max, process_set=process_set)
    highest, minus_lowest, *others = answer.tolist()
    answers = Answers(highest == -minus_lowest, *map(bool, others))
    if not answers.same_optimizers and not answers.in_backward:
        raise rf.MismatchError(
            "the ranks are stepping different optimizers: every rank must wrap its optimizers in "
            "the same order, with the same parameter names, and step them in the same order"
        )
    return answers
