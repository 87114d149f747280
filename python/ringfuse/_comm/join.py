"""Lets a rank that has run out of data wait for the others, and then catch up with them."""

from __future__ import annotations

import weakref
from typing import Protocol

from .objects import allgather_object
from .process_sets import communicator_of, drain, global_process_set, regrouped


class Replica(Protocol):
    """An optimizer that all ranks step together, except those that have joined."""

    steps: int  # Since the last join.

    def catch_up(self, root_rank: int) -> None: ...


# By a name that is the same on all ranks.
replicas: weakref.WeakValueDictionary[str, Replica] = weakref.WeakValueDictionary()


def join(device: int = -1) -> int:
    """Says that this rank has run out of data, and returns the last rank to say so.

    Until then it takes part in the others' allreduces with values that change nothing, though an
    average still divides by `size()`. `device` is the GPU for those, if this rank has used none.
    """
    drain()
    last = communicator_of(global_process_set).join(device)
    regrouped()
    own = dict(replicas)
    everyone = allgather_object({name: each.steps for name, each in own.items()}, "join.steps")
    for name in sorted(own):
        steps = [of_rank[name] for of_rank in everyone if name in of_rank]
        own[name].steps = 0
        if len(steps) == len(everyone) and min(steps) < max(steps):
            own[name].catch_up(steps.index(max(steps)))
    return last
