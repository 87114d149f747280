"""The folder of a debugger's run or of a profile, which a marker says is finished."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .store import Store, checked_uri, join

END_MARKER = "training_job_end.ts"
_SECONDS_TO_ANSWER = 20  # Which leaves s3fs one retry of a request that has stalled.


def impatient_store() -> Store:
    """For looks that hold up the start or the end of training."""
    return Store(seconds_to_look=_SECONDS_TO_ANSWER)


def location(name: str, given: Any) -> str:
    try:
        if not (text := os.fspath(given)):
            raise ValueError
        return checked_uri(text, Path.cwd()).rstrip("/") or "/"
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a local path or s3://BUCKET/KEY, not {given!r}") from None


def refuse_if_finished(run: str) -> None:
    if impatient_store().exists(join(run, END_MARKER)):
        raise ValueError(f"{run} already holds a finished run: remove it, or choose another folder")


def mark_end(run: str) -> None:
    Store().write(join(run, END_MARKER), [])
