"""Plotly's figures as plain data, for the report and for notebooks."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._format import Table
from ._samples import CPU, GPU, GPU_MEMORY, IO_WAIT, MEMORY

Figure = dict[str, Any]
Series = Mapping[str, tuple[Table, Table]]  # By name, the x and the y.

METRICS = {
    CPU: ("CPU", "%"),
    GPU: ("GPU", "%"),
    MEMORY: ("Memory", "%"),
    GPU_MEMORY: ("GPU memory", "%"),
    IO_WAIT: ("I/O wait", "%"),
    "ReceiveBytesPerSecond": ("Network in", "B/s"),
    "TransmitBytesPerSecond": ("Network out", "B/s"),
    "ReadThroughputInBytesPerSecond": ("Disk reads", "B/s"),
    "WriteThroughputInBytesPerSecond": ("Disk writes", "B/s"),
    "IOPS": ("Disk operations", "/s"),
}
COLOURS = {
    "data": "#e69f00",
    "forward": "#56b4e9",
    "backward": "#0072b2",
    "optimizer": "#009e73",
    "other": "#aab2bd",
    "evaluation": "#f0e442",
    "waiting": "#d55e00",
    "transfer": "#cc79a7",
}
_LINES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c6d31")
BINS = 40
_COLUMNS = 300
_ROW_PIXELS = 26


def _text(name: str) -> str:
    """Plotly reads tags in every label."""
    return html.escape(name, quote=False)


def _numbers(values: Any) -> list[float | None]:
    return [float(f"{v:.5g}") if np.isfinite(v) else None for v in np.asarray(values, float)]


def _figure(traces: list[Figure], title: str, x: str, y: str, **layout: Any) -> Figure:
    axes = {
        f"{axis}axis": {
            "title": {"text": name, "standoff": 8},
            "automargin": True,
            "gridcolor": "#e8ebef",
            "zeroline": False,
            **layout.pop(f"{axis}axis", {}),
        }
        for axis, name in (("x", x), ("y", y))
    }
    common = {
        "title": {"text": _text(title), "x": 0, "xref": "paper", "font": {"size": 14}},
        "height": 280,
        "margin": {"l": 10, "r": 10, "t": 36, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "colorway": _LINES,
        "legend": {"orientation": "h", "yref": "container", "y": 0, "traceorder": "normal"},
        "plot_bgcolor": "white",
    }
    return {"data": traces, "layout": {**common, **axes, **layout}}


def _on_one_grid(series: Series) -> tuple[Table, Table]:
    """A row for each, with NaN outside its own stretch."""
    xs = [x for x, _ in series.values()]
    grid = np.linspace(
        min(x[0] for x in xs), max(x[-1] for x in xs), min(_COLUMNS, max(map(len, xs)))
    )
    slack = (grid[-1] - grid[0]) / len(grid)
    rows = [
        np.where((grid >= x[0] - slack) & (grid <= x[-1] + slack), np.interp(grid, x, y), np.nan)
        for x, y in series.values()
    ]
    return grid, np.array(rows)


def _filled(series: Series) -> Series:
    return {name: pair for name, pair in series.items() if len(pair[0])}


def lines(series: Series, title: str, x: str, y: str) -> Figure:
    """Too many to tell apart become a band round their median."""
    styles: dict[str, Figure] = {}
    if len(series := _filled(series)) > len(_LINES):
        grid, rows = _on_one_grid(series)
        known = ~np.isnan(rows).all(0)
        grid, rows = grid[known], rows[:, known]
        low, middle, high = np.nanpercentile(rows, (0, 50, 100), axis=0)
        series = {"lowest": (grid, low), "highest": (grid, high), "median": (grid, middle)}
        edge = {"line": {"width": 0.5, "color": COLOURS["forward"]}}
        band = {**edge, "fill": "tonexty", "fillcolor": "rgba(86,180,233,0.3)"}
        styles = {"lowest": edge, "highest": band, "median": {"line": {"color": _LINES[0]}}}
    traces = [
        {
            "type": "scatter",
            "name": _text(name),
            "x": _numbers(xs),
            "y": _numbers(ys),
            "mode": "lines" if len(xs) > 1 else "markers",
            "line": {"width": 1.5},
            **styles.get(name, {}),
        }
        for name, (xs, ys) in series.items()
    ]
    scale = {"range": [0, 102]} if y == "%" else {"rangemode": "tozero", "exponentformat": "SI"}
    return _figure(traces, title, x, y, yaxis=scale, showlegend=True)


def heat_map(series: Series, title: str, x: str) -> Figure:
    """Of percentages."""
    traces = []
    if series := _filled(series):
        grid, rows = _on_one_grid(series)
        cells = {
            "x": _numbers(grid),
            "y": list(map(_text, series)),
            "z": list(map(_numbers, rows.round())),
        }
        scale = {"zmin": 0, "zmax": 100, "colorscale": "Viridis"}
        traces = [{"type": "heatmap", **cells, **scale, "colorbar": {"thickness": 10}}]
    height = min(800, 130 + _ROW_PIXELS * len(series))
    rows_axis = {"type": "category", "autorange": "reversed"}
    return _figure(traces, title, x, "", yaxis=rows_axis, height=height)


def stacked_bars(
    names: Sequence[str], parts: Mapping[str, Sequence[float]], title: str, x: str
) -> Figure:
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": _text(part),
            "x": _numbers(values),
            "y": list(map(_text, names)),
            "marker": {"color": COLOURS.get(part, _LINES[0])},
        }
        for part, values in parts.items()
        if any(values)
    ]
    height = min(800, 170 + _ROW_PIXELS * len(names))
    rows = {"type": "category", "autorange": "reversed"}
    gap = 0.25 if len(names) < 50 else 0
    return _figure(traces, title, x, "", yaxis=rows, barmode="stack", bargap=gap, height=height)


def histograms(series: Series, title: str, x: str) -> Figure:
    """Each pair has values, and how often each occurs. Too many are added up."""
    if len(series := _filled(series)) > len(_LINES):
        values, counts = map(np.concatenate, zip(*series.values()))
        series = {f"all {len(series)}": (values, counts)}
    edges = np.histogram_bin_edges(np.concatenate([[], *(v for v, _ in series.values())]), BINS)
    traces = [
        {
            "type": "bar",
            "name": _text(name),
            "opacity": 0.65,
            "x": _numbers((edges[:-1] + edges[1:]) / 2),
            "y": _numbers(np.histogram(values, edges, weights=counts)[0]),
        }
        for name, (values, counts) in series.items()
    ]
    return _figure(traces, title, x, "count", barmode="overlay", bargap=0.05, showlegend=True)
