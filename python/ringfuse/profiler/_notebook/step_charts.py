"""The charts of the training steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _charts as charts
from .._analysis import thinned
from .._events import STEP_PREFIX
from .._format import PHASES, Table
from .._readers import AlgorithmMetricsReader, FrameworkEvent
from .chart import (
    Chart,
    Groups,
    Patterns,
    Source,
    histogram_figure,
    histogram_source,
    matches,
    mean_lines,
    point_lists,
    series_name,
)

_SAGEMAKERS_PHASES = {"forward": "Forward-node", "backward": "Backward(post-forward)-node"}


def _step_series(events: Iterable[FrameworkEvent], metrics: Patterns, show_workers: bool) -> Groups:
    points = point_lists()
    for event in events:
        if event.event_name.startswith(STEP_PREFIX):
            line = f"rank {event.pid}" if show_workers else "all ranks"
            times = {event.event_name: event.duration, **{p: event.event_args[p] for p in PHASES}}
            for name, microseconds in times.items():
                points[name][line][event.event_args["step_num"]].append(microseconds / 1000)
    return {
        name: lines
        for name, lines in mean_lines(points).items()
        if _SAGEMAKERS_PHASES.get(name) in metrics
        or matches(metrics, name, _SAGEMAKERS_PHASES.get(name, name))
    }


class StepHistogram(Chart):
    """`select_metrics` may name any phase."""

    def __init__(self, metrics_reader: AlgorithmMetricsReader, width: int = 500) -> None:
        super().__init__(metrics_reader)
        self.width = width
        self.select_metrics: Patterns = ("Step:",)

    @property
    def step_metrics(self) -> dict[str, list[float]]:
        """The seconds of each chosen step or phase."""
        return {
            series_name(metric, line, self.show_workers): (milliseconds / 1000).tolist()
            for metric, lines in self._series(self._events).items()
            for line, (_, milliseconds) in lines.items()
        }

    @property
    def sources(self) -> dict[str, Source]:
        return {name: histogram_source(seconds) for name, seconds in self.step_metrics.items()}

    def plot(
        self,
        starttime: float = 0,
        endtime: float | None = None,
        select_metrics: Patterns = ("Step:", "forward", "backward"),
        show_workers: bool = True,
    ) -> None:
        self._start, self._end = starttime, endtime
        self.select_metrics, self.show_workers = select_metrics, show_workers
        self.create_plot()

    def create_plot(self, step_metrics: Mapping[str, Sequence[float]] | None = None) -> None:
        """Shows it anew, or else those durations in seconds."""
        if step_metrics is None:
            super().create_plot()
            return
        lines = {n: (np.arange(len(s)), 1000 * np.array(s)) for n, s in step_metrics.items()}
        self.figures = self._show([self._figure(n, {n: line}) for n, line in lines.items()], [])

    def _series(self, events: list[FrameworkEvent]) -> Groups:
        return _step_series(events, self.select_metrics, self.show_workers)

    def _figures(self, events: list[FrameworkEvent]) -> list[charts.Figure]:
        return [self._figure(metric, lines) for metric, lines in self._series(events).items()]

    def _figure(self, metric: str, lines: charts.Series) -> charts.Figure:
        figure = histogram_figure(lines, metric, "ms")
        figure["layout"]["width"] = self.width
        return figure


class StepTimelineChart(Chart):
    def __init__(
        self, metrics_reader: AlgorithmMetricsReader | None = None, width: int = 1000
    ) -> None:
        super().__init__(metrics_reader)
        self.width = width
        self._draw()

    @property
    def metric_names(self) -> list[str]:
        return [event.event_name for event in self._step_events()]

    @property
    def steps(self) -> list[list[float]]:
        """Each one's start and duration in seconds, and its number."""
        return [
            [event.start_time / 1e6, event.duration / 1e6, event.event_args["step_num"]]
            for event in self._step_events()
        ]

    @property
    def steps_np(self) -> Table:
        return np.array(self.steps).reshape(-1, 3)

    @property
    def start(self) -> float:
        return min((start for start, _, _ in self.steps), default=0)

    @property
    def source(self) -> Source:
        starts, seconds, numbers = self.steps_np.T
        columns = {"x": starts - self.start, "y": seconds, "step": numbers}
        return Source({**columns, "metric": self.metric_names})

    @property
    def plot(self) -> Any:
        """The first of `figures`, or None before any step."""
        return next(iter(self.figures), None)

    def _step_events(self) -> list[FrameworkEvent]:
        return [event for event in self._events if event.event_name.startswith(STEP_PREFIX)]

    def _figures(self, events: list[FrameworkEvent]) -> Iterator[charts.Figure]:
        for metric, lines in _step_series(events, ("Step:",), True).items():
            series = {name: thinned(*line, self.width) for name, line in lines.items()}
            figure = charts.lines(series, metric, "step", "ms")
            figure["layout"]["width"] = self.width
            yield figure
