"""The names that the adapters give to their own operations, which must match on all ranks."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Iterable

from ._process_sets import ProcessSet

_wrapped: collections.Counter[str] = collections.Counter()


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]


def backward_name(name: str | None) -> str | None:
    return None if name is None else f"{name}.grad"


def new_scope(names: Iterable[str], process_set: ProcessSet) -> str:
    """A prefix for an optimizer's operations, which its counterpart on each rank also gets.

    Only optimizers with the same names and ranks need to be wrapped in the same order everywhere.
    """
    digest = _digest((sorted(names), process_set.ranks))
    _wrapped[digest] += 1
    return f"optimizer.{digest}.{_wrapped[digest]}"


def gradients_scope(labels: Iterable[object]) -> str:
    """A prefix for one list of gradients. Ranks that hold different ones must not add them up."""
    return f"gradients.{_digest(list(labels))}"
