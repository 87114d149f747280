"""Records where a job's time goes, and says why it is slow. These classes are for notebooks."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._notebook import (
        Heatmap,
        MetricsHistogram,
        StepHistogram,
        StepTimelineChart,
        TimelineCharts,
    )
    from ._readers import AlgorithmMetricsReader, SystemMetricsReader
    from ._training_job import TrainingJob

__all__ = [
    "AlgorithmMetricsReader",
    "Heatmap",
    "MetricsHistogram",
    "StepHistogram",
    "StepTimelineChart",
    "SystemMetricsReader",
    "TimelineCharts",
    "TrainingJob",
]


def __getattr__(name: str) -> Any:
    """On first use, since every profiled process imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "._training_job" if name == "TrainingJob" else "._notebook"
    return getattr(importlib.import_module(module, __name__), name)
