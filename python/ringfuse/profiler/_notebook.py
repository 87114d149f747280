"""SageMaker's charts for notebooks. Times are in microseconds, and selectors are patterns."""

from __future__ import annotations

import collections
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._base.optional import require
from .._base.values import as_list
from . import _charts as charts
from ._analysis import thinned
from ._events import STEP_PREFIX
from ._format import PHASES, Table
from ._readers import AlgorithmMetricsReader, FrameworkEvent, SystemMetricsReader
from ._samples import RATES, SystemEvent, samples_of

Patterns = Sequence[str]
_Groups = dict[str, dict[str, tuple[Table, Table]]]  # By chart, and by line.
_ALL = (".*",)
_TOTAL = "total"
_SAGEMAKERS_PHASES = {"forward": "Forward-node", "backward": "Backward(post-forward)-node"}


def _matches(patterns: Patterns, *names: str) -> bool:
    return any(re.search(p, name, re.IGNORECASE) for p in as_list(patterns) for name in names)


def _as_arrays(points: dict[str, dict[str, dict[float, list[float]]]]) -> _Groups:
    return {
        chart: {
            line: (np.array(times := sorted(values)), np.array([np.mean(values[t]) for t in times]))
            for line, values in sorted(lines.items())
        }
        for chart, lines in points.items()
    }


def _tree() -> Any:
    return collections.defaultdict(
        lambda: collections.defaultdict(lambda: collections.defaultdict(list))
    )


def _system_series(
    events: Iterable[SystemEvent], dimensions: Patterns, names: Patterns, show_workers: bool
) -> _Groups:
    points = _tree()
    for time, event in ((s[0].timestamp, event) for s in samples_of(events) for event in s):
        is_device = event.type in ("cpu", "gpu")
        chart = event.dimension if is_device else event.name
        if _matches(dimensions, chart, event.dimension, event.type):
            for name in (event.name, _TOTAL) if is_device else (_TOTAL,):
                if _matches(names, name, *[event.name] * (not is_device)):
                    line = f"{event.node_id} {name}" if show_workers else name
                    points[chart][line][time].append(event.value)
    return _as_arrays(points)


def _step_series(
    events: Iterable[FrameworkEvent], metrics: Patterns, show_workers: bool
) -> _Groups:
    points = _tree()
    for event in events:
        if event.event_name.startswith(STEP_PREFIX):
            line = f"rank {event.pid}" if show_workers else "all ranks"
            times = {event.event_name: event.duration, **{p: event.event_args[p] for p in PHASES}}
            for name, microseconds in times.items():
                points[name][line][event.event_args["step_num"]].append(microseconds / 1000)
    return {
        name: lines
        for name, lines in _as_arrays(points).items()
        if _SAGEMAKERS_PHASES.get(name) in metrics or _matches(metrics, name)
    }


def _label(metric: str) -> tuple[str, str]:
    return charts.METRICS.get(metric, (metric, "" if metric in RATES else "%"))


class _Chart:
    """`figures` has Plotly's figures. In a notebook they are shown, and then changed in place."""

    def __init__(self, reader: Any, starttime: float = 0, endtime: float | None = None) -> None:
        if reader is None:
            raise ValueError(f"{type(self).__name__} needs a reader of metrics")
        self.figures: list[Any] = []
        self._reader, self._start, self._end = reader, starttime, endtime
        self._places: list[Any] = []

    def update_data(self, current_timestamp: float | None = None) -> None:
        """Draws again, up to that time or else to the latest."""
        self._end = current_timestamp
        self._draw()

    def _figures(self, events: list[Any]) -> Iterable[charts.Figure]:
        raise NotImplementedError

    def _draw(self) -> None:
        self._reader.refresh_event_file_list()
        events = self._reader.get_events(self._start, self._end or math.inf)
        self.figures = _show(self._figures(events), self._places)


def _show(figures: Iterable[charts.Figure], places: list[Any]) -> list[Any]:
    plotly = require("plotly.graph_objects", "The profiler's charts")
    drawn = [plotly.Figure(figure).update_layout(template="none") for figure in figures]
    if (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
        for index, figure in enumerate(drawn):
            content = {"application/vnd.plotly.v1+json": figure.to_plotly_json()}
            if index < len(places):
                places[index].update(content, raw=True)
            else:
                places.append(ipython.display.display(content, raw=True, display_id=True))
    return drawn


class TimelineCharts(_Chart):
    """The last `x` samples of each dimension. The event "total" is the mean of its devices."""

    def __init__(
        self,
        system_metrics_reader: SystemMetricsReader,
        framework_metrics_reader: AlgorithmMetricsReader | None = None,
        starttime: float = 0,
        endtime: float | None = None,
        select_dimensions: Patterns = _ALL,
        select_events: Patterns = _ALL,
        x: int = 1000,
        show_workers: bool = True,
    ) -> None:
        super().__init__(system_metrics_reader, starttime, endtime)
        self._framework, self._samples = framework_metrics_reader, x
        self._selection = select_dimensions, select_events, show_workers
        self._times: Table = np.empty(0)
        self._draw()

    def _figures(self, events: list[SystemEvent]) -> Iterator[charts.Figure]:
        for index, (metric, lines) in enumerate(_system_series(events, *self._selection).items()):
            last = {
                name: (x[-self._samples :], y[-self._samples :]) for name, (x, y) in lines.items()
            }
            if index == 0:
                self._times = next(iter(last.values()))[0]
            since = {name: (x - events[0].timestamp, y) for name, (x, y) in last.items()}
            title, unit = _label(metric)
            yield charts.lines(since, title, "seconds", unit)

    def find_time_annotations(self, indexes: Sequence[int]) -> list[FrameworkEvent]:
        """The framework's events between those samples of the first line."""
        if self._framework is None:
            raise ValueError("these charts were made with no framework_metrics_reader")
        if not len(indexes) or not len(self._times):
            return []
        self._framework.refresh_event_file_list()
        first, last = self._times.take([min(indexes), max(indexes)], mode="clip")
        return self._framework.get_events(1e6 * first, 1e6 * last)

    def plot_detailed_profiler_data(self, indexes: Sequence[int]) -> None:
        """Adds a chart of the time that the costliest of those events took."""
        totals = collections.Counter[str]()
        for event in self.find_time_annotations(indexes):
            totals[event.event_name] += event.duration
        costliest = dict(totals.most_common(20))
        parts = {"time": [microseconds / 1000 for microseconds in costliest.values()]}
        self.figures += _show([charts.stacked_bars(list(costliest), parts, "Events", "ms")], [])


class Heatmap(_Chart):
    """`select_metrics` adds to `select_dimensions`."""

    def __init__(
        self,
        metrics_reader: SystemMetricsReader,
        select_metrics: Patterns = (),
        starttime: float = 0,
        endtime: float | None = None,
        select_dimensions: Patterns = (".*CPU", ".*GPU"),
        select_events: Patterns = _ALL,
        plot_height: int = 350,
        show_workers: bool = True,
    ) -> None:
        super().__init__(metrics_reader, starttime, endtime)
        dimensions = [*as_list(select_metrics), *as_list(select_dimensions)]
        self._selection, self._height = (dimensions, select_events, show_workers), plot_height
        self._draw()

    def _figures(self, events: list[SystemEvent]) -> Iterator[charts.Figure]:
        rows = {
            f"{name} {_label(metric)[0]}": thinned(
                x - events[0].timestamp, 100 * y / (y.max() or 1) if metric in RATES else y
            )
            for metric, lines in _system_series(events, *self._selection).items()
            for name, (x, y) in lines.items()
        }
        figure = charts.heat_map(rows, "Utilisation, in percent", "seconds")
        figure["layout"]["height"] = self._height
        yield figure


class MetricsHistogram(_Chart):
    def __init__(self, metrics_reader: SystemMetricsReader) -> None:
        super().__init__(metrics_reader)
        self._selection: tuple[Patterns, Patterns, bool] = _ALL, _ALL, True

    def plot(
        self,
        starttime: float = 0,
        endtime: float | None = None,
        select_dimensions: Patterns = _ALL,
        select_events: Patterns = _ALL,
        show_workers: bool = True,
    ) -> None:
        self._start, self._end, self._places = starttime, endtime, []
        self._selection = select_dimensions, select_events, show_workers
        self._draw()

    def _figures(self, events: list[SystemEvent]) -> Iterator[charts.Figure]:
        for metric, lines in _system_series(events, *self._selection).items():
            yield _histograms(lines, *_label(metric))


def _histograms(lines: charts.Series, title: str, unit: str) -> charts.Figure:
    return charts.histograms({n: (y, np.ones(len(y))) for n, (_, y) in lines.items()}, title, unit)


class StepHistogram(_Chart):
    """`select_metrics` may name any phase."""

    def __init__(self, metrics_reader: AlgorithmMetricsReader, width: int = 500) -> None:
        super().__init__(metrics_reader)
        self._width = width
        self._selection: tuple[Patterns, bool] = ("Step:",), True

    def plot(
        self,
        starttime: float = 0,
        endtime: float | None = None,
        select_metrics: Patterns = ("Step:", "forward", "backward"),
        show_workers: bool = True,
    ) -> None:
        self._start, self._end, self._places = starttime, endtime, []
        self._selection = select_metrics, show_workers
        self._draw()

    def _figures(self, events: list[FrameworkEvent]) -> Iterator[charts.Figure]:
        for metric, lines in _step_series(events, *self._selection).items():
            figure = _histograms(lines, metric, "ms")
            figure["layout"]["width"] = self._width
            yield figure


class StepTimelineChart(_Chart):
    def __init__(
        self, metrics_reader: AlgorithmMetricsReader | None = None, width: int = 1000
    ) -> None:
        super().__init__(metrics_reader)
        self._width = width
        self._draw()

    def _figures(self, events: list[FrameworkEvent]) -> Iterator[charts.Figure]:
        for metric, lines in _step_series(events, ("Step:",), True).items():
            series = {name: thinned(*line, self._width) for name, line in lines.items()}
            figure = charts.lines(series, metric, "step", "ms")
            figure["layout"]["width"] = self._width
            yield figure
