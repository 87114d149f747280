"""The charts of the hosts' samples."""

from __future__ import annotations

import collections
import math
import types
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..._base.values import as_list
from .. import _charts as charts
from .._analysis import thinned
from .._format import Table
from .._readers import AlgorithmMetricsReader, FrameworkEvent, SystemMetricsReader
from .._samples import RATES, SystemEvent, samples_of
from .chart import (
    Chart,
    Groups,
    Patterns,
    Source,
    histogram_figure,
    histogram_source,
    matches,
    mean_lines,
    plotly_figure,
    point_lists,
    series_name,
)

_Metrics = dict[str, dict[str, Any]]  # By dimension, and by event.
_Spans = dict[str, list[list[int]]]  # Each has a start and an end in milliseconds, and a row.
_ALL = (".*",)
_TOTAL, _ALL_HOSTS = "total", "node_total"


def _label(metric: str) -> tuple[str, str]:
    return charts.METRICS.get(metric, (metric, "" if metric in RATES else "%"))


def _is_device(event: SystemEvent) -> bool:
    return event.type in ("cpu", "gpu")


def _mean(series: Iterable[Sequence[Any]]) -> Table:
    """As far as the shortest goes."""
    return np.array([np.mean(each, 0) for each in zip(*series)])


def _with_totals(readings: Iterable[tuple[str, str, Any]], earlier: _Metrics | None) -> _Metrics:
    found = {
        dimension: {name: list(values) for name, values in named.items() if name != _TOTAL}
        for dimension, named in (earlier or {}).items()
    }
    for dimension, name, value in readings:
        found.setdefault(dimension, {}).setdefault(name, []).append(value)
    return {
        dimension: {**{n: np.array(v) for n, v in named.items()}, _TOTAL: _mean(named.values())}
        for dimension, named in found.items()
    }


class _SystemChart(Chart):
    select_dimensions: Patterns = _ALL
    select_events: Patterns = _ALL
    start = 0  # What smdebug takes from each timestamp.

    @cached_property
    def last_timestamp_system_metrics(self) -> float:
        return self.last_timestamp

    @cached_property
    def system_metrics(self) -> _Metrics:
        return self.preprocess_system_metrics(self._events)

    def preprocess_system_metrics(
        self, events: Iterable[SystemEvent], /, system_metrics: _Metrics | None = None
    ) -> _Metrics:
        """The values of those events, after the ones that `system_metrics` has."""
        raise NotImplementedError

    @cached_property
    def available_dimensions(self) -> list[str]:
        return list(dict.fromkeys(map(self._dimension, self._events)))

    @cached_property
    def available_events(self) -> list[str]:
        return list(dict.fromkeys(name for event in self._events for name in (event.name, _TOTAL)))

    @cached_property
    def filtered_dimensions(self) -> set[str]:
        return {dimension for dimension, _ in self._chosen}

    @cached_property
    def filtered_events(self) -> set[str]:
        return {name for _, name in self._chosen}

    @cached_property
    def _chosen(self) -> set[tuple[str, str]]:
        return {(self._dimension(e), name) for e in self._events for name in self._drawn_in(e)}

    def _dimension(self, event: SystemEvent) -> str:
        return series_name(event.dimension, event.node_id, self.show_workers)

    def _drawn_in(self, event: SystemEvent) -> list[str]:
        """The selected lines that an event counts in. What is not a device is its own total."""
        if _is_device(event):
            is_selected = matches(self.select_dimensions, event.dimension, self._dimension(event))
            return [
                n for n in (event.name, _TOTAL) if is_selected and matches(self.select_events, n)
            ]
        names = event.name, event.type, event.dimension, self._dimension(event)
        is_selected = matches(self.select_dimensions, *names)
        return (
            [event.name] if is_selected and matches(self.select_events, event.name, _TOTAL) else []
        )

    def _selected(self, metrics: _Metrics) -> _Metrics:
        return {
            dimension: {
                name: each for name, each in named.items() if (dimension, name) in self._chosen
            }
            for dimension, named in metrics.items()
            if dimension in self.filtered_dimensions
        }

    def _series(self, events: list[SystemEvent]) -> Groups:
        points = point_lists()
        for time, event in ((s[0].timestamp, event) for s in samples_of(events) for event in s):
            for drawn in self._drawn_in(event):
                chart, name = (event.dimension, drawn) if _is_device(event) else (drawn, _TOTAL)
                line = f"{event.node_id} {name}" if self.show_workers else name
                points[chart][line][time].append(event.value)
        return mean_lines(points)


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
        self.div = types.SimpleNamespace(text="")  # Says which samples were last asked about.
        self._times: Table = np.empty(0)
        self._draw()

    def preprocess_system_metrics(
        self, events: Iterable[SystemEvent], system_metrics: _Metrics | None = None
    ) -> _Metrics:
        """A row has a timestamp and a value."""
        rows = ((self._dimension(e), e.name, (e.timestamp, e.value)) for e in events)
        return _with_totals(rows, system_metrics)

    @cached_property
    def sources(self) -> dict[str, dict[str, Source]]:
        return {
            dimension: {name: Source(dict(zip("xy", rows.T))) for name, rows in named.items()}
            for dimension, named in self._selected(self.system_metrics).items()
        }

    def find_time_annotations(self, indexes: Sequence[int]) -> list[FrameworkEvent]:
        """The framework's events between the first line's samples with those indexes."""
        if (reader := self.framework_metrics_reader) is None:
            raise ValueError("these charts were made with no framework_metrics_reader")
        if not len(indexes) or not len(self._times):
            return []
        self.div.text = f"Samples {min(indexes)} to {max(indexes)}"
        reader.refresh_event_file_list()
        first, last = self._times.take([min(indexes), max(indexes)], mode="clip")
        return reader.get_events(1e6 * first, 1e6 * last)

    def plot_system_metrics(self) -> list[Any]:
        """Makes the figures anew, and does not show them."""
        self.figures = list(map(plotly_figure, self._figures(self._events)))
        return self.figures

    def plot_detailed_profiler_data(self, indexes: Sequence[int]) -> None:
        """Adds a chart of the time that the costliest of those events took."""
        totals = collections.Counter[str]()
        for event in self.find_time_annotations(indexes):
            totals[event.event_name] += event.duration
        if not totals:
            return
        costliest = dict(totals.most_common(20))
        parts = {"time": [microseconds / 1000 for microseconds in costliest.values()]}
        bars = charts.stacked_bars(list(costliest), parts, "Events", "ms")
        self.figures += self._show([bars], [])

    def plot_framework_events(
        self,
        events: Iterable[FrameworkEvent],
        begin_timestamp: float = 0,
        end_timestamp: float = math.inf,
    ) -> _Spans:
        """All but the data loaders' events, with a row for each phase. Like smdebug's, it draws
        nothing, and leaves the range to the reader."""
        return _spans((e.event_phase, e.event_phase, e) for e in events if not _is_loading(e))

    def plot_dataloaders(
        self,
        events: Iterable[FrameworkEvent],
        begin_timestamp: float = 0,
        end_timestamp: float = math.inf,
    ) -> _Spans:
        """The other events, by name, with a row for each thread."""
        return _spans((e.event_name, (e.pid, e.tid), e) for e in events if _is_loading(e))

    def _figures(self, events: list[SystemEvent]) -> Iterator[charts.Figure]:
        for index, (metric, lines) in enumerate(self._series(events).items()):
            if index == 0:
                self._times = next(iter(lines.values()))[0]
            last = slice(-self.width, None)
            since = {n: (x[last] - events[0].timestamp, y[last]) for n, (x, y) in lines.items()}
            title, unit = _label(metric)
            figure = charts.lines(since, title, "seconds", unit)
            if len(figure["data"]) == len(lines):  # A band's points are not samples.
                for trace, (x, _) in zip(figure["data"], lines.values()):
                    trace["customdata"] = list(range(len(x))[last])
                    trace["hovertemplate"] = "%{y} at %{x} s, index %{customdata}"
            yield figure


def _is_loading(event: FrameworkEvent) -> bool:
    return event.event_phase == "loader"


def _spans(placed: Iterable[tuple[str, object, FrameworkEvent]]) -> _Spans:
    spans: _Spans = {}
    rows: dict[object, int] = {}
    for key, row, event in placed:
        span = [event.start_time // 1000, event.end_time // 1000, rows.setdefault(row, len(rows))]
        spans.setdefault(key, []).append(span)
    return spans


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

    def preprocess_system_metrics(
        self, events: Iterable[SystemEvent], system_metrics: _Metrics | None = None
    ) -> _Metrics:
        """By host first, with rates in percent of their highest. "node_total" has the means."""
        if system_metrics:
            raise ValueError("a Heatmap's values are scaled, so none can be added; give all events")
        highest: dict[tuple[str, str], float] = collections.defaultdict(float)
        for event in (events := list(events)):
            key = event.node_id, event.name
            highest[key] = max(highest[key], event.value)
        readings = collections.defaultdict(list)
        for event in events:
            scale = 100 / (highest[event.node_id, event.name] or 1) if event.name in RATES else 1
            readings[event.node_id].append((event.dimension, event.name, scale * event.value))
        hosts = {node: _with_totals(its, None) for node, its in readings.items()}
        dimensions = dict.fromkeys(dimension for its in hosts.values() for dimension in its)
        means = {
            each: {_TOTAL: _mean(its[each][_TOTAL] for its in hosts.values() if each in its)}
            for each in dimensions
        }
        return {**hosts, _ALL_HOSTS: means}

    @cached_property
    def width(self) -> int:
        """The number of samples that every row has."""
        return min(map(len, self._rows.values()), default=0)

    @cached_property
    def source(self) -> Source:
        rows, width = self._rows, self.width
        images = [values[None, :width] for values in rows.values()]
        same = {key: [value] * len(rows) for key, value in {"x": 0, "dw": width, "dh": 1}.items()}
        return Source({"image": images, "y": list(range(len(rows))), "metric": list(rows), **same})

    @cached_property
    def plot(self) -> Any:
        return next(iter(self.figures), None)

    def _dimension(self, event: SystemEvent) -> str:
        return event.dimension

    @cached_property
    def _rows(self) -> dict[str, Table]:
        return {
            f"{dimension}_{name}_{node}": values
            for node, its in self.system_metrics.items()
            for dimension, named in self._selected(its).items()
            for name, values in named.items()
        }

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
        self.last_timestamp = metrics_reader.get_timestamp_of_latest_available_file()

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

    def preprocess_system_metrics(
        self, all_events: Iterable[SystemEvent] = (), system_metrics: _Metrics | None = None
    ) -> _Metrics:
        readings = ((self._dimension(event), event.name, event.value) for event in all_events)
        return _with_totals(readings, system_metrics)

    @cached_property
    def sources(self) -> dict[str, dict[str, Source]]:
        return {
            dimension: {name: histogram_source(values) for name, values in named.items()}
            for dimension, named in self._selected(self.system_metrics).items()
        }

    def _figures(self, events: list[SystemEvent]) -> Iterator[charts.Figure]:
        for metric, lines in self._series(events).items():
            yield histogram_figure({name: y for name, (_, y) in lines.items()}, *_label(metric))
