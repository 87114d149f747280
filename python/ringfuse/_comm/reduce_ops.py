"""The reduce ops: plain integers, with Horovod's values."""

from __future__ import annotations

import warnings
from typing import Final

import numpy as np

Average: Final = 0
Sum: Final = 1
Adasum: Final = 2
Min: Final = 3
Max: Final = 4
Product: Final = 5
NONLINEAR = (Min, Max, Product)
_OPS = (Average, Sum, Adasum, Min, Max, Product)


def resolve_op(op: int | None, average: object) -> int:
    if average is not None:
        if op is not None:
            raise ValueError("give op, or the deprecated average, but not both")
        if not isinstance(average, (bool, np.bool_)):  # Sum, passed by position, would be true.
            meant = f"name={average!r}" if isinstance(average, str) else "op="
            raise TypeError(f"the second argument is average, a bool; did you mean {meant}?")
        message = "average is deprecated; use op=Average or op=Sum"
        warnings.warn(message, DeprecationWarning, stacklevel=3)
        return Average if average else Sum
    if op is None:
        return Average
    if op not in _OPS:
        raise ValueError(f"op is {op!r}, but it must be Average, Sum, Adasum, Min, Max or Product")
    return op
