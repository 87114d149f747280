"""The report: one page that works offline."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._base.documents import FORMAT_VERSION
from .._base.optional import require
from .._rules.verdict import Verdict
from ..debugger.summary import summarize
from . import _charts as charts
from ._analysis import Analysis, ranked, thinned
from ._profile import Profile
from ._ranks import ALL_PHASES, Rank, in_words
from ._rules._overall import LEVELS
from ._rules._rule import Rule
from ._samples import CPU, GPU

NAME = "profiler-report.html"


def _quantity(value: float, unit: str) -> str:
    for prefix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{value / size:.3g} {prefix}{unit}"
    return f"{value:.0f}{unit}" if unit == "%" else f"{value:.0f} {unit}"


@functools.cache
def _template() -> Any:
    jinja2 = require("jinja2", "The profiler's report")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        duration=in_words,
        quantity=_quantity,
        date=lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds)),
    )
    return environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))


def _step_charts(ranks: Sequence[Rank], axis: tuple[float, float, str]) -> Iterator[charts.Figure]:
    if not ranks:
        return
    names, has_steps = [f"rank {rank.number}" for rank in ranks], all(r.steps for r in ranks)
    parts = {
        phase: [1000 * r.sums[phase] / (r.steps if has_steps else r.seconds) for r in ranks]
        for phase in ALL_PHASES
    }
    unit = "step" if has_steps else "second"
    yield charts.stacked_bars(names, parts, "Time by phase and rank", f"ms a {unit}")
    if has_steps:
        zero, scale, label = axis
        history = {
            n: ((r.history[0] - zero) / scale, 1000 * r.history[1]) for n, r in zip(names, ranks)
        }
        yield charts.lines(history, "Step time", label, "ms")
        first = [next(iter(rank.durations.values())) for rank in ranks]
        spread = {name: (1000 * each.seconds, each.counts) for name, each in zip(names, first)}
        yield charts.histograms(spread, "Step durations", "ms")


def _host_charts(analysis: Analysis, axis: tuple[float, float, str]) -> Iterator[charts.Figure]:
    zero, scale, label = axis
    series = {
        metric: {host: ((x - zero) / scale, y) for host, (x, y) in analysis.series[metric].items()}
        for metric in charts.METRICS
        if metric in analysis.series
    }
    rows = {
        f"{host} {charts.METRICS[metric][0]}": pair
        for metric in (CPU, GPU)
        for host, pair in series.get(metric, {}).items()
    }
    if rows:
        yield charts.heat_map(rows, "Utilisation, in percent", label)
    for metric, hosts in series.items():
        if metric in (CPU, GPU) or any(y.any() for _, y in hosts.values()):
            title, unit = charts.METRICS[metric]
            yield charts.lines(hosts, title, label, unit)


def _learning(profile: Profile) -> tuple[list[Verdict], charts.Figure | None, str | None]:
    """The debugger's verdicts and loss curve, or else why there are none."""
    try:
        summary = summarize(profile.manifest.get("debug") or profile.uri)
    except (OSError, ValueError) as error:
        return [], None, f"The debugger's run could not be read: {error}"
    if summary is None:
        return [], None, "The debugger has saved nothing: see --debug, or DebugHookConfig."
    curves = {
        name: thinned(np.array(steps, float), np.array(values))
        for name, (steps, values) in summary.losses.items()
    }
    return summary.verdicts, charts.lines(curves, "Loss", "step", "") if curves else None, None


def _stages(profile: Profile) -> dict[str, float]:
    if not (profile.loop_began and profile.loop_ended):
        return {}
    marks = profile.began, profile.loop_began, profile.loop_ended, profile.ended
    return dict(zip(("Start-up", "Training loop", "Finishing"), np.diff(marks).clip(0)))


def render(name: str, analysis: Analysis, rules: Sequence[Rule]) -> bytes:
    plotly = require("plotly.offline", "The profiler's report")
    profile, by_name = analysis.profile, {rule.name: rule for rule in rules}
    seconds = max(profile.ended - profile.began, 1e-3)
    scale, unit = (
        (3600, "hours") if seconds > 10800 else (60, "minutes") if seconds > 600 else (1, "seconds")
    )
    axis, ranks = (profile.began, scale, unit), [rank for rank in profile.ranks if rank.seconds]
    verdicts, loss, no_debugger = _learning(profile)
    page: str = _template().render(
        version=FORMAT_VERSION,
        name=name,
        profile=profile,
        seconds=seconds,
        hosts=len(analysis.series.get(CPU, ())),
        stages=_stages(profile),
        rules=ranked(rules),
        ranks=ranks,
        step_charts=list(_step_charts(ranks, axis)),
        host_charts=list(_host_charts(analysis, axis)),
        usage=getattr(by_name.get("OverallSystemUsage"), "details", {}),
        framework=getattr(by_name.get("OverallFrameworkMetrics"), "details", {}),
        metrics=charts.METRICS,
        levels=LEVELS,
        verdicts=verdicts,
        loss=loss,
        no_debugger=no_debugger,
        plotly=plotly.get_plotlyjs(),
    )
    return page.encode(errors="replace")


def as_notebook(job: str, rules: Sequence[Rule]) -> bytes:
    """The findings, and the code that draws the job's charts."""
    found = [f"{rule.name}: {rule.verdict().message}" for rule in ranked(rules) if rule.finding]
    code = (
        "from ringfuse.profiler import Heatmap, StepHistogram, TrainingJob\n\n"
        f"job = TrainingJob({job!r})\n"
        "Heatmap(job.get_systems_metrics_reader())\n"
        "StepHistogram(job.get_framework_metrics_reader()).plot()"
    )
    cells: list[dict[str, Any]] = [
        {"cell_type": "raw", "source": "\n\n".join(found) or "No rule found a cause of slowness."},
        {"cell_type": "code", "source": code, "outputs": [], "execution_count": None},
    ]
    notebook = {
        "nbformat": 4,
        "nbformat_minor": 4,
        "metadata": {"ringfuse": {"version": FORMAT_VERSION}},
        "cells": [{**cell, "metadata": {}} for cell in cells],
    }
    return json.dumps(notebook, indent=1).encode()
