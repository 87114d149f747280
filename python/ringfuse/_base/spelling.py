"""Suggests the word that a user may have meant."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def nearest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about `word`, which is none of `choices`."""
    by_lower = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(str(word).lower()[:100], by_lower, 1, 0)
    return f"; the nearest is {by_lower[found[0]]}" if found else ""


def misspelling_of(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` differs from only by letter case or a slip of a letter or two."""
    if any(map(str.isdigit, word)):  # A name of one's own, such as `layer1`.
        return None
    alike = [each for each in choices if abs(len(each) - len(word)) <= 2]
    return next(iter(difflib.get_close_matches(word.lower(), alike, 1, 0.8)), None)
