"""Gives results the array type of their inputs."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ._core import Result


def as_array(value: Any) -> Any:
    """Lets numbers and lists stand for NumPy arrays, where nothing is written in place."""
    if isinstance(value, (int, float, complex, list, tuple, np.generic)):
        return np.asarray(value)
    return value


def namespace_of(array: Any) -> Any:
    """The library that `array` belongs to, or NumPy if that cannot make arrays from DLPack."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    for kind in type(array).__mro__:
        library = sys.modules.get(kind.__module__.partition(".")[0])
        if hasattr(library, "from_dlpack"):
            return library
    return np


def output_for(array: Any, result: Result | None) -> Any:
    """`result` as an array like `array`, without a copy; or `array` if the work was in place."""
    if result is None:
        return array
    if isinstance(array, np.ndarray):
        return result.numpy(array.dtype)
    return namespace_of(array).from_dlpack(result)
