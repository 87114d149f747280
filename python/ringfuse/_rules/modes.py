"""The modes in which steps are counted, with smdebug's names."""

from __future__ import annotations

import enum


class modes(enum.Enum):
    """Each mode counts its own steps. GLOBAL counts them all."""

    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4

    __hash__ = object.__hash__  # Enum's own runs in Python, and every step looks modes up.
