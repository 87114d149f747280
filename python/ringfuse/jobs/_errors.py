"""The errors of the job service, each with the code that SageMaker's API gives it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class BadRequest(ValueError):
    code = "ValidationException"


class NameInUse(BadRequest):
    code = "ResourceInUse"


class NoSuchJob(BadRequest):
    code = "ResourceNotFound"


class PlatformFault(Exception):
    """A host was lost, or did not start: the fault of neither the request nor the script."""


class StoreError(OSError):
    """A store could not be reached, or refused. A later attempt may fare better."""


def nearest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about `word`, which is none of `choices`."""
    by_lower = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(str(word).lower()[:100], by_lower, 1, 0)
    return f"; the nearest is {by_lower[found[0]]}" if found else ""
