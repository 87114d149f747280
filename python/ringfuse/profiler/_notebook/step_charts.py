"""The charts of the training steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..._base.values import as_list
from .. import _charts as charts
from .._analysis import thinned
from .._events import STEP_PREFIX
from .._format import PHASES, Table
from .._readers import AlgorithmMetricsReader, FrameworkEvent
from .chart import (
    Chart,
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


def _durations(
    events: Iterable[FrameworkEvent], metrics: Patterns
) -> Iterator[tuple[str, FrameworkEvent, float]]:
    """The seconds of each chosen step or phase, after its name and its step."""
    for event in events:
        if event.event_name.startswith(STEP_PREFIX):
            times = {event.event_name: event.duration, **{p: event.event_args[p] for p in PHASES}}
            for name, microseconds in times.items():
                theirs = _SAGEMAKERS_PHASES.get(name, name)
                if theirs in as_list(metrics) or matches(metrics, name, theirs):
                    yield name, event, microseconds / 1e6


class StepHistogram(Chart):
    """`select_metrics` may name any phase."""

    def __init__(self, metrics_reader: AlgorithmMetricsReader, width: int = 500) -> None:
        super().__init__(metrics_reader)
        self.last_timestamp = metrics_reader.get_timestamp_of_latest_available_file()
        self.width = width
        self.select_metrics: Patterns = ("Step:",)

    @cached_property
    def step_metrics(self) -> dict[str, list[float]]:
        """The seconds of each chosen step or phase."""
        found: dict[str, list[float]] = {}
        for name, step, seconds in _durations(self._events, self.select_metrics):
            found.setdefault(series_name(name, step.node_id, self.show_workers), []).append(seconds)
        return found

    @cached_property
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
        figures = [_histogram(name, {name: seconds}) for name, seconds in step_metrics.items()]
        self.figures = self._show(figures, [])

    def _figures(self, events: list[FrameworkEvent]) -> list[charts.Figure]:
        found: dict[str, dict[str, list[float]]] = {}
        for name, step, seconds in _durations(events, self.select_metrics):
            line = f"rank {step.pid}" if self.show_workers else "all ranks"
            found.setdefault(name, {}).setdefault(line, []).append(seconds)
        return [_histogram(name, lines) for name, lines in found.items()]


def _histogram(title: str, lines: Mapping[str, Sequence[float]]) -> charts.Figure:
    return histogram_figure({n: 1000 * np.array(lines[n]) for n in sorted(lines)}, title, "ms")


class StepTimelineChart(Chart):
    """A line has at most `width` points."""

    def __init__(
        self, metrics_reader: AlgorithmMetricsReader | None = None, width: int = 1000
    ) -> None:
        super().__init__(metrics_reader)
        self.width = width
        self._draw()

    @cached_property
    def metric_names(self) -> list[str]:
        return [event.event_name for event in self._step_events()]

    @cached_property
    def steps(self) -> list[list[float]]:
        """Each one's start and duration in seconds, and its number."""
        return [
            [event.start_time / 1e6, event.duration / 1e6, event.event_args["step_num"]]
            for event in self._step_events()
        ]

    @cached_property
    def steps_np(self) -> Table:
        return np.array(self.steps).reshape(-1, 3)

    @cached_property
    def start(self) -> float:
        return min((start for start, _, _ in self.steps), default=0)

    @cached_property
    def source(self) -> Source:
        starts, seconds, numbers = self.steps_np.T
        columns = {"x": starts - self.start, "y": seconds, "step": numbers}
        return Source({**columns, "metric": self.metric_names})

    @cached_property
    def plot(self) -> Any:
        """The first of `figures`, or None before any step."""
        return next(iter(self.figures), None)

    def _step_events(self) -> list[FrameworkEvent]:
        return [event for event in self._events if event.event_name.startswith(STEP_PREFIX)]

    def _figures(self, events: list[FrameworkEvent]) -> Iterator[charts.Figure]:
        points = point_lists()
        for name, step, seconds in _durations(events, [STEP_PREFIX]):
            points[name][f"rank {step.pid}"][step.event_args["step_num"]].append(1000 * seconds)
        for metric, lines in mean_lines(points).items():
            series = {name: thinned(*line, self.width) for name, line in lines.items()}
            yield charts.lines(series, metric, "step", "ms")
