"""One line of the doctor's report."""

from __future__ import annotations

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    status: str  # "ok"; "absent", for something optional; or "failed".
    detail: str
    fix: str | None = None


def cause_of(error: Exception) -> str:
    """The last line of a failed job's error, which is its rank's or its ssh's own."""
    return next(line for line in reversed(str(error).splitlines()) if line.strip(" -"))
