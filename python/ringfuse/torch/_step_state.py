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


class StepState(NamedTuple):
    same_optimizers: bool  # On all ranks. The others are true if they are on any rank.
    in_backward: bool
    unreduced: bool
    edited: bool
    replaced: bool


def sync_step_state(
    process_set: rf.ProcessSet,
    scopes: Iterable[str],
    *,
    in_backward: bool,
    unreduced: bool,
    edited: bool = False,
    replaced: bool = False,
    sample: int = 0,
) -> StepState:
    """Ranks whose `sample` of the gradients differs have edited them, whether they know or not."""
    digest = zlib.crc32(" ".join(scopes).encode())
    answer = np.array(
        [digest, -digest, sample, -sample, in_backward, unreduced, edited, replaced], np.int64
    )
    rf.allreduce_(answer, name="optimizer.step_state", op=rf.Max, process_set=process_set)
    digests, samples, flags = answer[:2], answer[2:4], map(bool, answer[4:].tolist())
    answers = StepState(digests[0] == -digests[1], *flags)
    if samples[0] != -samples[1]:
        answers = answers._replace(edited=True)
    if not answers.same_optimizers and not answers.in_backward:
        raise rf.MismatchError(
            "the ranks are stepping different optimizers: every rank must wrap its optimizers in "
            "the same order, with the same parameter names, and step them in the same order"
        )
    return answers
