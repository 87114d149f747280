"""Tells a change in a loss from the noise of its mini-batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_BLOCKS = 10


class Estimate(NamedTuple):
    value: float
    error: float  # The standard error.


def mean_of(values: Sequence[float] | NDArray[Any]) -> Estimate:
    """The error comes from differences between neighbours, so that a trend does not count as noise.

    Those of blocks of values also catch noise that lasts for several steps.
    """
    array = np.asarray(values, float)
    variance = 0.0
    if array.size > 1:
        variance = float(np.mean(np.diff(array) ** 2)) / 2 / array.size
    if array.size >= 5 * _BLOCKS:
        blocks = [part.mean() for part in np.array_split(array, _BLOCKS)]
        variance = max(variance, float(np.mean(np.diff(blocks) ** 2)) / 2 / _BLOCKS)
    return Estimate(float(array.mean()), math.sqrt(variance))


def fall(before: NDArray[Any], after: NDArray[Any]) -> Estimate:
    """In percent. Logarithms keep a few large losses from deciding it."""
    if before.min() > 0 and after.min() > 0:
        early, late = mean_of(np.log(before)), mean_of(np.log(after))
        ratio = math.exp(min(late.value - early.value, 50))
        return Estimate(100 * (1 - ratio), 100 * ratio * math.hypot(early.error, late.error))
    early, late = mean_of(before), mean_of(after)
    scale = 100 / (abs(early.value) or 1)
    return Estimate(scale * (early.value - late.value), scale * math.hypot(early.error, late.error))
