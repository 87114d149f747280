"""What a rule has found."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

Parameters = Mapping[str, str]


class Verdict(NamedTuple):
    rule: str
    status: str  # IssuesFound, NoIssuesFound or Error.
    step: int | None = None
    rank: int | None = None
    tensor: str | None = None
    message: str = ""
