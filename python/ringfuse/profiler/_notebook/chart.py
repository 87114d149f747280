"""What the charts share: reading a range of events, selecting lines, and showing figures."""

from __future__ import annotations

import collections
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._base.optional import require
from ..._base.values import as_list
from .. import _charts as charts
from .._format import Table

Patterns = Sequence[str]
Groups = dict[str, dict[str, tuple[Table, Table]]]  # By chart, and by line.


class Source(NamedTuple):
    """A chart's data, in the columns that smdebug gives to Bokeh."""

    data: dict[str, Any]


def matches(patterns: Patterns, *names: str) -> bool:
    return any(re.search(p, name, re.IGNORECASE) for p in as_list(patterns) for name in names)


def point_lists() -> Any:
    """By chart, by line and by x."""
    return collections.defaultdict(
        lambda: collections.defaultdict(lambda: collections.defaultdict(list))
    )


def mean_lines(points: dict[str, dict[str, dict[float, list[float]]]]) -> Groups:
    return {
        chart: {
            line: (np.array(times := sorted(values)), np.array([np.mean(values[t]) for t in times]))
            for line, values in sorted(lines.items())
        }
        for chart, lines in points.items()
    }


def series_name(name: str, node: str, show_workers: bool) -> str:
    return f"{name}-nodeid:{node}" if show_workers else name


def plotly_figure(figure: charts.Figure) -> Any:
    plotly = require("plotly.graph_objects", "The profiler's charts")
    return plotly.Figure(figure).update_layout(template="none")


def histogram_figure(lines: Mapping[str, Any], title: str, unit: str) -> charts.Figure:
    counted = {name: (np.array(values), np.ones(len(values))) for name, values in lines.items()}
    return charts.histograms(counted, title, unit)


def histogram_source(values: Sequence[float]) -> Source:
    counts, edges = np.histogram(values, charts.BINS)
    return Source({"top": counts, "left": edges[:-1], "right": edges[1:]})


class Chart:
    """`figures` has Plotly's figures. In a notebook they are shown, and then changed in place.

    The cached properties are attributes in smdebug. Each drawing resets them.
    """

    show_workers = True

    def __init__(self, reader: Any, starttime: float = 0, endtime: float | None = None) -> None:
        if reader is None:
            raise ValueError(f"{type(self).__name__} needs a reader of metrics")
        self.figures: list[Any] = []
        self.metrics_reader, self._start, self._end = reader, starttime, endtime
        self.last_timestamp: float = 0  # Up to which it has drawn, or would draw.
        self.target: Any = None  # IPython's handle of the last figure that was shown.
        self._events: list[Any] = []
        self._handles: list[Any] = []

    def update_data(self, current_timestamp: float | None = None) -> None:
        """Draws again, up to that time or else to the latest."""
        self._end = current_timestamp
        self._draw()

    def create_plot(self) -> None:
        """Shows it anew, in this cell."""
        self._handles = []
        self._draw()

    def clear(self) -> None:
        self.figures, self._events = [], []
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)

    def _figures(self, events: list[Any]) -> Iterable[charts.Figure]:
        raise NotImplementedError

    def _draw(self) -> None:
        reader = self.metrics_reader
        reader.refresh_event_file_list()
        self.clear()
        end = reader.get_timestamp_of_latest_available_file() if self._end is None else self._end
        self.last_timestamp, self._events = end, reader.get_events(self._start, end)
        self.figures = self._show(self._figures(self._events), self._handles)

    def _show(self, figures: Iterable[charts.Figure], handles: list[Any]) -> list[Any]:
        drawn = list(map(plotly_figure, figures))
        if (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
            for index, figure in enumerate(drawn):
                content = {"application/vnd.plotly.v1+json": figure.to_plotly_json()}
                if index < len(handles):
                    handles[index].update(content, raw=True)
                else:
                    self.target = ipython.display.display(content, raw=True, display_id=True)
                    handles.append(self.target)
        return drawn
