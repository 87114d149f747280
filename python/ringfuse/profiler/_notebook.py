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


def _series_name(name: str, node: str, show_workers: bool) -> str:
    return f"{name}-nodeid:{node}" if show_workers else name


class _Chart:
    """`figures` has Plotly's figures. In a notebook they are shown, and then changed in place."""

    show_workers = True

    def __init__(self, reader: Any, starttime: float = 0, endtime: float | None = None) -> None:
        if reader is None:
            raise ValueError(f"{type(self).__name__} needs a reader of metrics")
        self.figures: list[Any] = []
        self.metrics_reader, self._start, self._end = reader, starttime, endtime
        self.last_timestamp: float = 0  # Up to which it has drawn.
        self._events: list[Any] = []
        self._places: list[Any] = []

    def update_data(self, current_timestamp: float | None = None) -> None:
        """Draws again, up to that time or else to the latest."""
        self._end = current_timestamp
        self._draw()

    def create_plot(self) -> None:
        """Shows it anew, in this cell."""
        self._places = []
        self._draw()

    def clear(self) -> None:
        self.figures, self._events = [], []

    def _figures(self, events: list[Any]) -> Iterable[charts.Figure]:
        raise NotImplementedError

    def _draw(self) -> None:
        reader = self.metrics_reader
        reader.refresh_event_file_list()
        self.last_timestamp = self._end or reader.get_timestamp_of_latest_available_file()
        self._events = reader.get_events(self._start, self.last_timestamp)
        self.figures = _show(self._figures(self._events), self._places)


class _SystemChart(_Chart):
    select_dimensions: Patterns = _ALL
    select_events: Patterns = _ALL

    @property
    def last_timestamp_system_metrics(self) -> float:
        return self.last_timestamp

    @property
    def system_metrics(self) -> dict[str, dict[str, list[float]]]:
        return self.preprocess_system_metrics(self._events)

    def preprocess_system_metrics(
        self, events: Iterable[SystemEvent] = (), system_metrics: Any = None
    ) -> dict[str, dict[str, list[float]]]:
        """The values by dimension and by event, after those of `system_metrics`."""
        found: dict[str, dict[str, list[float]]] = {} if system_metrics is None else system_metrics
        for event in events:
            dimension = _series_name(event.dimension, event.node_id, self.show_workers)
            found.setdefault(dimension, {}).setdefault(event.name, []).append(event.value)
        for named in found.values():
            named.pop(_TOTAL, None)
            named[_TOTAL] = [sum(values) / len(values) for values in zip(*named.values())]
        return found

    @property
    def available_dimensions(self) -> list[str]:
        return list(self.system_metrics)

    @property
    def available_events(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.system_metrics.values() for name in each))

    @property
    def filtered_dimensions(self) -> set[str]:
        return {
            each for each in self.available_dimensions if _matches(self.select_dimensions, each)
        }

    @property
    def filtered_events(self) -> set[str]:
        return {each for each in self.available_events if _matches(self.select_events, each)}

    def _series(self, events: list[SystemEvent]) -> _Groups:
        return _system_series(events, self.select_dimensions, self.select_events, self.show_workers)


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


class TimelineCharts(_SystemChart):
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
        self.system_metrics_reader = system_metrics_reader
        self.framework_metrics_reader = framework_metrics_reader
        self.select_dimensions, self.select_events = select_dimensions, select_events
        self.show_workers, self.width = show_workers, x
        self._times: Table = np.empty(0)
        self._draw()

    def _figures(self, events: list[SystemEvent]) -> Iterator[charts.Figure]:
        for index, (metric, lines) in enumerate(self._series(events).items()):
            last = {name: (x[-self.width :], y[-self.width :]) for name, (x, y) in lines.items()}
            if index == 0:
                self._times = next(iter(last.values()))[0]
            since = {name: (x - events[0].timestamp, y) for name, (x, y) in last.items()}
            title, unit = _label(metric)
            yield charts.lines(since, title, "seconds", unit)

    def find_time_annotations(self, indexes: Sequence[int]) -> list[FrameworkEvent]:
        """The framework's events between those samples of the first line."""
        if (reader := self.framework_metrics_reader) is None:
            raise ValueError("these charts were made with no framework_metrics_reader")
        if not len(indexes) or not len(self._times):
            return []
        reader.refresh_event_file_list()
        first, last = self._times.take([min(indexes), max(indexes)], mode="clip")
        return reader.get_events(1e6 * first, 1e6 * last)

    def plot_system_metrics(self) -> None:
        self.create_plot()

    def plot_detailed_profiler_data(self, indexes: Sequence[int]) -> None:
        """Adds a chart of the time that the costliest of those events took."""
        self.plot_framework_events(self.find_time_annotations(indexes))

    def plot_framework_events(
        self,
        events: Iterable[FrameworkEvent],
        begin_timestamp: float = 0,
        end_timestamp: float = math.inf,
    ) -> None:
        totals = collections.Counter[str]()
        for event in events:
            if event.end_time >= begin_timestamp and event.start_time <= end_timestamp:
                totals[event.event_name] += event.duration
        costliest = dict(totals.most_common(20))
        parts = {"time": [microseconds / 1000 for microseconds in costliest.values()]}
        self.figures += _show([charts.stacked_bars(list(costliest), parts, "Events", "ms")], [])

    def plot_dataloaders(
        self,
        events: Iterable[FrameworkEvent],
        begin_timestamp: float = 0,
        end_timestamp: float = math.inf,
    ) -> None:
        loading = (event for event in events if event.event_phase == "loader")
        self.plot_framework_events(loading, begin_timestamp, end_timestamp)


class Heatmap(_SystemChart):
    """`select_metrics` adds to `select_dimensions`. AWS's notebooks give a second reader there."""

    def __init__(
        self,
        metrics_reader: SystemMetricsReader,
        select_metrics: Patterns | AlgorithmMetricsReader = (),
        starttime: float = 0,
        endtime: float | None = None,
        select_dimensions: Patterns = (".*CPU", ".*GPU"),
        select_events: Patterns = _ALL,
        plot_height: int = 350,
        show_workers: bool = True,
    ) -> None:
        super().__init__(metrics_reader, starttime, endtime)
        more = [] if isinstance(select_metrics, AlgorithmMetricsReader) else select_metrics or []
        self.select_dimensions = [*as_list(more), *as_list(select_dimensions)]
        self.select_events, self.show_workers = select_events, show_workers
        self.plot_height = plot_height
        self._draw()

    def _figures(self, events: list[SystemEvent]) -> Iterator[charts.Figure]:
        rows = {
            f"{name} {_label(metric)[0]}": thinned(
                x - events[0].timestamp, 100 * y / (y.max() or 1) if metric in RATES else y
            )
            for metric, lines in self._series(events).items()
            for name, (x, y) in lines.items()
        }
        figure = charts.heat_map(rows, "Utilisation, in percent", "seconds")
        figure["layout"]["height"] = self.plot_height
        yield figure


class MetricsHistogram(_SystemChart):
    def __init__(self, metrics_reader: SystemMetricsReader) -> None:
        super().__init__(metrics_reader)

    def plot(
        self,
        starttime: float = 0,
        endtime: float | None = None,
        select_dimensions: Patterns = _ALL,
        select_events: Patterns = _ALL,
        show_workers: bool = True,
    ) -> None:
        self._start, self._end, self.show_workers = starttime, endtime, show_workers
        self.select_dimensions, self.select_events = select_dimensions, select_events
        self.create_plot()

    def _figures(self, events: list[SystemEvent]) -> Iterator[charts.Figure]:
        for metric, lines in self._series(events).items():
            yield _histograms(lines, *_label(metric))


def _histograms(lines: charts.Series, title: str, unit: str) -> charts.Figure:
    return charts.histograms({n: (y, np.ones(len(y))) for n, (_, y) in lines.items()}, title, unit)


class StepHistogram(_Chart):
    """`select_metrics` may name any phase."""

    def __init__(self, metrics_reader: AlgorithmMetricsReader, width: int = 500) -> None:
        super().__init__(metrics_reader)
        self.width = width
        self.select_metrics: Patterns = ("Step:",)

    @property
    def step_metrics(self) -> dict[str, list[float]]:
        """The seconds of each chosen step or phase."""
        return {
            _series_name(metric, line, self.show_workers): (milliseconds / 1000).tolist()
            for metric, lines in self._series(self._events).items()
            for line, (_, milliseconds) in lines.items()
        }

    def _series(self, events: list[FrameworkEvent]) -> _Groups:
        return _step_series(events, self.select_metrics, self.show_workers)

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

    def _figures(self, events: list[FrameworkEvent]) -> Iterator[charts.Figure]:
        for metric, lines in self._series(events).items():
            figure = _histograms(lines, metric, "ms")
            figure["layout"]["width"] = self.width
            yield figure


class StepTimelineChart(_Chart):
    def __init__(
        self, metrics_reader: AlgorithmMetricsReader | None = None, width: int = 1000
    ) -> None:
        super().__init__(metrics_reader)
        self.width = width
        self._draw()

    def _step_events(self) -> list[FrameworkEvent]:
        return [event for event in self._events if event.event_name.startswith(STEP_PREFIX)]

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
        return np.array(self.steps)

    def _figures(self, events: list[FrameworkEvent]) -> Iterator[charts.Figure]:
        for metric, lines in _step_series(events, ("Step:",), True).items():
            series = {name: thinned(*line, self.width) for name, line in lines.items()}
            figure = charts.lines(series, metric, "step", "ms")
            figure["layout"]["width"] = self.width
            yield figure
