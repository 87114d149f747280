"""The limits within which an elastic job may shrink and grow."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from .._base.environment import setting

HEARTBEAT_VARIABLE = "HEARTBEAT_TIMEOUT_SECONDS"


@dataclass(frozen=True)
class Elasticity:
    first_size: int
    min_size: int
    max_size: int = sys.maxsize
    discovery_script: str | None = None
    slots_per_host: int = 1
    reset_limit: int = sys.maxsize
    cooldown_range: Sequence[float] | None = None  # With none, a lost slot stays lost.
    timeout: int = 600
    heartbeat_timeout: int = 10  # Less than other jobs have, since a mistake costs only a slot.


def _seconds_in(name: str, default: int) -> int:
    variable, text = setting(name)
    if text and not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError(f"{variable} is {text!r}, but it must be a whole number of seconds")
    return int(text) if text else default


def choose_elasticity(
    size: int,
    *,
    min_size: int | None,
    max_size: int | None,
    discovery_script: str | None,
    slots_per_host: int | None,
    reset_limit: int | None,
    cooldown_range: Sequence[int] | None,
    timeout: int | None = None,
) -> Elasticity | None:
    """None for a job whose ranks are fixed."""
    if min_size is None and discovery_script is None:
        others = max_size, slots_per_host, reset_limit, cooldown_range, timeout
        if any(option is not None for option in others):
            raise ValueError("the elastic options need --min-np or --host-discovery-script")
        return None
    chosen = Elasticity(
        size,
        size if min_size is None else min_size,
        Elasticity.max_size if max_size is None else max_size,
        discovery_script,
        Elasticity.slots_per_host if slots_per_host is None else slots_per_host,
        Elasticity.reset_limit if reset_limit is None else reset_limit,
        cooldown_range,
        _seconds_in("ELASTIC_TIMEOUT", Elasticity.timeout) if timeout is None else timeout,
        _seconds_in(HEARTBEAT_VARIABLE, Elasticity.heartbeat_timeout),
    )
    if not 1 <= chosen.min_size <= size <= chosen.max_size:
        most = "" if max_size is None else f" and {max_size}"
        raise ValueError(
            "1 <= --min-np <= -np <= --max-np must hold, "
            f"but they are {chosen.min_size}, {size}{most}"
        )
    for flag, value, least in (
        ("--slots-per-host", chosen.slots_per_host, 1),
        ("--reset-limit", chosen.reset_limit, 0),
        ("--elastic-timeout", chosen.timeout, 1),
    ):
        if value < least:
            raise ValueError(f"{flag} must be at least {least}, not {value}")
    if cooldown_range is not None and not (
        len(cooldown_range) == 2 and 1 <= cooldown_range[0] <= cooldown_range[1]
    ):
        raise ValueError(f"the cool-down range must be 1 <= LO <= HI seconds, not {cooldown_range}")
    return chosen
