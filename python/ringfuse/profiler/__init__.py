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
    from ._readers import AlgorithmMetricsReader, SystemMetricsReader, TimeUnits
    from ._training_job import TrainingJob

__all__ = [
    "AlgorithmMetricsReader",
    "Heatmap",
    "MetricsHistogram",
    "StepHistogram",
    "StepTimelineChart",
    "SystemMetricsReader",
    "TimeUnits",
    "TimelineCharts",
    "TrainingJob",
]
_MODULES = {
    "AlgorithmMetricsReader": "._readers",
    "SystemMetricsReader": "._readers",
    "TimeUnits": "._readers",
    "TrainingJob": "._training_job",
}


def __getattr__(name: str) -> Any:
    """On first use, since every profiled process imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES.get(name, "._notebook"), __name__), name)
