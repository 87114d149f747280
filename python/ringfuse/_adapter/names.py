"""The names that the adapters give to their own operations, which must match on all ranks."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Callable, Iterable

from .._comm.process_sets import ProcessSet, global_process_set

BATCH_NORM, GRADIENTS = "sync_batch_norm", "gradients"  # What those operations' names start with.

_wrapped: collections.Counter[str] = collections.Counter()


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]


def backward_name(name: str | None) -> str | None:
    return None if name is None else f"{name}.grad"


def new_scope(names: Iterable[str], process_set: ProcessSet) -> str:
    """A prefix for an optimizer's operations, which its counterpart on each rank also gets.

    Only optimizers with the same names and ranks need to be wrapped in the same order everywhere.
    """
    ranks = None if process_set is global_process_set else process_set.ranks  # It may grow.
    digest = _digest((sorted(names), ranks))
    _wrapped[digest] += 1
    return f"optimizer.{digest}.{_wrapped[digest]}"


def remember_scopes() -> Callable[[], None]:
    """Returns a function that forgets the scopes given out since, which a new rank never had."""
    before = _wrapped.copy()

    def rewind() -> None:
        _wrapped.clear()
        _wrapped.update(before)

    return rewind


def gradients_scope(labels: Iterable[object]) -> str:
    """A prefix for one list of gradients. Ranks that hold different ones must not add them up."""
    return f"{GRADIENTS}.{_digest(list(labels))}"
