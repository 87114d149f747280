"""Exports saved steps to TensorBoard, with a folder for each mode."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._storage.event_file import EventFile
from .._format import Statistics
from .step import Capture, Step

_BUCKETS = 30


def _histogram(elements: NDArray[Any]) -> dict[str, Any] | None:
    values = elements[np.isfinite(elements)].astype(float)
    if not values.size:
        return None
    low, high = values.min(), values.max()
    edges = np.linspace(low, high, _BUCKETS + 1) if low < high else np.array([low, high])
    return {
        "min": low,
        "max": high,
        "num": values.size,
        "sum": values.sum(),
        "sum_squares": np.square(values).sum(),
        "bucket_limit": edges[1:],
        "bucket": np.histogram(values, edges)[0].astype(float),
    }


def _summaries(capture: Capture) -> Iterator[dict[str, Any]]:
    field, elements = capture.field, capture.elements
    for name in field.reductions:
        statistics = Statistics.unpack(capture.statistics, math.prod(field.shape))
        value = statistics.reduction(name.removeprefix("abs_"), name.startswith("abs_"))
        yield {"tag": f"{field.name}/{name}", "simple_value": value}
    if elements is not None and elements.dtype.kind != "c":
        if elements.size == 1:
            yield {"tag": field.name, "simple_value": float(elements.item())}
        elif capture.histogram and (histogram := _histogram(elements)):
            yield {"tag": field.name, "histo": histogram}


class Board:
    def __init__(self, folder: str, rank: int) -> None:
        self._folder = f"{folder}/worker_{rank}" if rank else folder
        self._files: dict[str, EventFile] = {}

    def add(self, step: Step) -> None:
        if (mode := step.mode.name.lower()) not in self._files:
            self._files[mode] = EventFile(f"{self._folder}/{mode}")
        for capture in step.captures.values():
            if values := list(_summaries(capture)):
                self._files[mode].add(step.mode_step, values, capture.time or step.time)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
