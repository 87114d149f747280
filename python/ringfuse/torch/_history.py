"""What comes next in a training loop that repeats."""

from __future__ import annotations

import collections
import itertools
from typing import Callable, Generic, TypeVar

T = TypeVar("T")

LENGTH = 128  # A pattern must fit twice.


class History(Generic[T]):
    """Ranks that add equal items in the same places expect the same one."""

    def __init__(self, is_worth_expecting: Callable[[T], bool] = lambda _: True) -> None:
        self._is_worth_expecting = is_worth_expecting
        self._past: collections.deque[T] = collections.deque(maxlen=LENGTH)
        self._period = 1

    @property
    def expected(self) -> T | None:
        return self._past[-self._period] if self._past else None

    @property
    def latest(self) -> T:
        return self._past[-1]

    def add(self, item: T) -> None:
        was_expected = item == self.expected
        self._past.append(item)
        if not was_expected:
            self._period = self._find_period()

    def clear(self) -> None:
        self._past.clear()

    def _find_period(self) -> int:
        """The one that has held for longest. With none, the latest worthwhile item is expected."""
        past = list(self._past)

        def merit(period: int) -> tuple[int, bool]:
            pairs = zip(reversed(past), reversed(past[:-period]))
            repeats = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            # Otherwise one odd item would be expected again and again.
            is_seen_twice = repeats >= period
            return repeats * is_seen_twice, self._is_worth_expecting(past[-period])

        return max(range(1, len(past) + 1), key=merit)
