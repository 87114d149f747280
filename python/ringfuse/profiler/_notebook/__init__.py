"""SageMaker's charts for notebooks. Times are in microseconds, and selectors are patterns."""

from .step_charts import StepHistogram, StepTimelineChart
from .system_charts import Heatmap, MetricsHistogram, TimelineCharts

__all__ = ["Heatmap", "MetricsHistogram", "StepHistogram", "StepTimelineChart", "TimelineCharts"]
