"""How long a rank has to end, between a stop's signal and SIGKILL."""

from __future__ import annotations

import os
import re
import signal

SECONDS_TO_END = 5.0
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
GRACE_VARIABLE = "RINGFUSE_STOP_GRACE_SECONDS"
_LONGEST_GRACE = 86400


def grace_seconds(default: float, given: str | None = None) -> float:
    """`given` is the flag's text, which wins over the variable."""
    source = GRACE_VARIABLE if given is None else "--stop-grace-seconds"
    text = os.environ.get(GRACE_VARIABLE, "") if given is None else given
    if given is None and not text.strip():
        return default
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text) or int(text) > _LONGEST_GRACE:
        raise ValueError(
            f"{source} must be a whole number from 0 to {_LONGEST_GRACE}, not {text!r}"
        )
    return int(text)
