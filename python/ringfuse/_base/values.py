"""Checks a setting's value, which a job or a file may give as text."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable
from typing import Any


def as_list(given: str | Iterable[Any] | None) -> list[Any]:
    """Commas divide a text, except inside a pattern's braces or brackets."""
    if not isinstance(given, str):
        return list(() if given is None else given)
    return [part.strip() for part in re.split(r",(?![^{\[]*[}\]])", given) if part.strip()]


def checked_patterns(given: str | Iterable[str] | None) -> list[str]:
    patterns = [given] if isinstance(given, str) else list(given or ())
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ValueError(f"{pattern!r} is no regular expression: {error}") from None
    return patterns


def whole_number(name: str, given: Any, least: int) -> int:
    try:
        if (value := int(given) if isinstance(given, str) else operator.index(given)) >= least:
            return value
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} must be a whole number of at least {least}, not {given!r}")


def flag(name: str, given: Any) -> bool:
    if (text := str(given).strip().lower()) not in ("true", "false", "1", "0"):
        raise ValueError(f"{name} must be true or false, not {given!r}")
    return text in ("true", "1")
