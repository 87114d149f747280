"""The notebooks' charts, and the members that smdebug's have."""

import math
import shutil

import numpy as np
import pytest
from smdebug.profiler.algorithm_metrics_reader import LocalAlgorithmMetricsReader
from smdebug.profiler.analysis.notebook_utils.heatmap import Heatmap
from smdebug.profiler.analysis.notebook_utils.metrics_histogram import MetricsHistogram
from smdebug.profiler.analysis.notebook_utils.step_histogram import StepHistogram
from smdebug.profiler.analysis.notebook_utils.step_timeline_chart import StepTimelineChart
from smdebug.profiler.analysis.notebook_utils.timeline_charts import TimelineCharts
from smdebug.profiler.system_metrics_reader import LocalSystemMetricsReader
from smdebug.profiler.utils import TimeUnits

from jobs import DATA
from profiler_support import START, write_samples
from ringfuse.profiler import AlgorithmMetricsReader

# The public methods and attributes of smdebug 1.0.34's classes.
SELECTING = """available_dimensions available_events filtered_dimensions filtered_events create_plot
    preprocess_system_metrics select_dimensions select_events show_workers system_metrics target"""
MEMBERS = {
    Heatmap: f"""{SELECTING} last_timestamp last_timestamp_system_metrics metrics_reader plot
        plot_height source start width""",
    MetricsHistogram: f"{SELECTING} clear last_timestamp metrics_reader plot sources update_data",
    TimelineCharts: f"""{SELECTING} div figures find_time_annotations framework_metrics_reader
        last_timestamp_system_metrics plot_dataloaders plot_detailed_profiler_data sources start
        plot_framework_events plot_system_metrics system_metrics_reader update_data width""",
    StepHistogram: """clear create_plot last_timestamp metrics_reader plot select_metrics sources
        show_workers step_metrics target update_data width""",
    StepTimelineChart: """create_plot last_timestamp metric_names metrics_reader plot source start
        steps steps_np target update_data width""",
}


@pytest.fixture
def stored(tmp_path):
    """Format 1, of 30 steps on 2 ranks, of which rank 1 sleeps for 50 ms after each."""
    return shutil.copytree(DATA / "profile-1", tmp_path / "run")


def traces(chart):
    return {(f.layout.title.text, each.name): each for f in chart.figures for each in f.data}


@pytest.mark.parametrize(
    ("unit", "in_a_second"),
    [("SECONDS", 1), ("MILLISECONDS", 10**3), ("MICROSECONDS", 10**6), ("NANOSECONDS", 10**9)],
)
def test_the_readers_take_a_range_in_any_unit(stored, tmp_path, unit, in_a_second):
    system = LocalSystemMetricsReader(write_samples(tmp_path / "samples", 200, gpu0=7, cpu0=1))
    times = (START + 59) * in_a_second, (START + 60) * in_a_second
    found = system.get_events(*times, TimeUnits[unit], event_type="gpu")
    assert [(each.timestamp - START, each.value) for each in found] == [(59, 7), (59.5, 7), (60, 7)]

    framework = LocalAlgorithmMetricsReader(stored, use_in_memory_cache=True)
    every = framework.get_events(0, math.inf)
    second = every[-1].start_time // 10**6
    late = [each for each in every if each.end_time >= second * 10**6]
    assert 0 < len(late) < len(every)
    assert framework.get_events(second * in_a_second, math.inf, unit=TimeUnits[unit]) == late
    with pytest.raises(TypeError, match="unit must be one of TimeUnits"):
        framework.get_events(0, 1, unit)


def test_the_system_charts_draw_what_is_selected(tmp_path):
    write_samples(tmp_path, 200, cpu0=10, cpu1=lambda _, i: i % 2 * 50, gpu0=70, memory=5)
    reader = LocalSystemMetricsReader(tmp_path)
    assert reader.get_timestamp_of_first_available_file() == 1e6 * START
    assert len(reader.get_events(1e6 * (START + 59), 1e6 * (START + 60.1))) == 3 * 4

    chart = TimelineCharts(
        reader, None, select_dimensions=["CPU", "GPU"], select_events=["total"], x=4
    )
    drawn = {key: list(each.y) for key, each in traces(chart).items()}
    assert drawn == {("CPU", "algo-1 total"): [5, 30, 5, 30], ("GPU", "algo-1 total"): [70] * 4}
    chart.update_data(1e6 * (START + 0.1))
    assert list(traces(chart)["CPU", "algo-1 total"].y) == [5]

    [cells] = traces(Heatmap(reader, select_events=["[cg]pu0"])).values()
    assert {row: set(values) for row, values in zip(cells.y, cells.z)} == {
        "algo-1 cpu0 CPU": {10},
        "algo-1 gpu0 GPU": {70},
    }
    both = Heatmap(
        reader, AlgorithmMetricsReader(tmp_path), select_dimensions=["GPU"], plot_height=450
    )
    assert both.last_timestamp == reader.get_timestamp_of_latest_available_file()
    assert both.filtered_dimensions == {each for each in both.available_dimensions if "GPU" in each}
    assert set(both.system_metrics["algo-1"]["GPUUtilization"]["total"]) == {70}
    assert both.figures[0].layout.height == 450
    (histogram := MetricsHistogram(reader)).plot(select_events=["cpu1"], show_workers=False)
    assert [count for count in traces(histogram)["CPU", "cpu1"].y if count] == [100, 100]


def test_the_step_charts_draw_every_step(stored):
    reader = LocalAlgorithmMetricsReader(stored)
    (histogram := StepHistogram(reader)).plot()
    assert {title for title, _ in traces(histogram)} == {
        "Step:ModeKeys.TRAIN",
        "forward",
        "backward",
    }
    assert {sum(each.y) for each in traces(histogram).values()} == {30}
    line = traces(StepTimelineChart(reader))["Step:ModeKeys.TRAIN", "rank 1"]
    assert (list(line.x), min(line.y[:-1]) > 50) == (list(range(30)), True)

    chart = TimelineCharts(LocalSystemMetricsReader(stored), reader)
    assert 0 < len(chart.find_time_annotations([0, 10**6])) <= len(reader.get_events(0, math.inf))
    chart.plot_detailed_profiler_data([0, 10**6])
    assert chart.figures[-1].data[0].y[0] == "Step:ModeKeys.TRAIN"


@pytest.mark.parametrize("has_events", [True, False])
@pytest.mark.parametrize("kind", MEMBERS)
def test_a_chart_has_smdebugs_members(kind, has_events, stored, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    of_steps = kind in (StepHistogram, StepTimelineChart)
    reader = LocalAlgorithmMetricsReader if of_steps else LocalSystemMetricsReader
    chart = kind(reader(stored if has_events else empty))
    assert [name for name in MEMBERS[kind].split() if not hasattr(chart, name)] == []


def test_the_system_charts_data_have_smdebugs_shapes(tmp_path):
    hosts = "algo-1", "algo-2"
    write_samples(tmp_path, 4, hosts, cpu0=lambda host, i: 10 * i + 40 * host, cpu1=20)
    reader = LocalSystemMetricsReader(tmp_path)
    second, totals = "CPUUtilization-nodeid:algo-2", [30, 35, 40, 45]

    chart = TimelineCharts(reader, None, select_events=["cpu0"], x=3)
    assert chart.system_metrics[second]["cpu0"][1].tolist() == [START + 0.5, 50]
    assert chart.system_metrics[second]["total"][:, 1].tolist() == totals
    [(name, source)] = chart.sources[second].items()
    assert (name, *source.data["x"] - START) == ("cpu0", 0, 0.5, 1, 1.5)
    assert source.data["y"].tolist() == [40, 50, 60, 70]
    drawn = chart.plot_system_metrics()[0].data[1]
    assert (drawn.y, drawn.customdata) == ((50, 60, 70), (1, 2, 3))

    chart = Heatmap(reader, select_events=["total"])
    rows = dict(zip(chart.source.data["metric"], np.vstack(chart.source.data["image"]).tolist()))
    assert rows == {
        "CPUUtilization_total_algo-1": [10, 15, 20, 25],
        "CPUUtilization_total_algo-2": totals,
        "CPUUtilization_total_node_total": [20, 25, 30, 35],
    }
    assert (chart.width, chart.available_dimensions) == (4, ["CPUUtilization"])
    assert chart.plot is chart.figures[0]

    (chart := MetricsHistogram(reader)).plot()
    events = reader.get_events(0, math.inf)
    earlier = chart.preprocess_system_metrics(all_events=events[:8])
    assert chart.preprocess_system_metrics(events[8:], earlier)[second]["total"].tolist() == totals
    bars = chart.sources[second]["cpu0"].data
    assert (sum(bars["top"]), bars["left"][0], bars["right"][-1]) == (4, 40, 70)


def test_the_step_charts_data_have_smdebugs_shapes(stored):
    reader = LocalAlgorithmMetricsReader(stored)
    events = reader.get_events(0, math.inf)
    steps = [event for event in events if event.event_phase == "step"]

    chart = StepTimelineChart(reader)
    assert chart.start == steps[0].start_time / 1e6
    assert chart.source.data["x"][0] == 0
    assert chart.source.data["y"].tolist() == [event.duration / 1e6 for event in steps]
    assert sorted(chart.source.data["step"]) == sorted(2 * list(range(30)))

    (chart := StepHistogram(reader)).plot(select_metrics=[r"Backward\(post-forward\)-node"])
    assert sum(sum(source.data["top"]) for source in chart.sources.values()) == 60
    chart.plot(select_metrics="Step:", show_workers=False)
    assert chart.step_metrics == {"Step:ModeKeys.TRAIN": [event.duration / 1e6 for event in steps]}
    assert [sum(each.y) for each in traces(chart).values()] == [60]
    chart.create_plot(step_metrics={"own": [0.001, 0.001, 0.003]})
    assert [count for count in traces(chart)["own", "own"].y if count] == [2, 1]

    chart = TimelineCharts(LocalSystemMetricsReader(stored), reader)
    loading = steps[0]._replace(event_phase="loader", event_name="next", end_time=7000)
    given = [steps[0], loading._replace(start_time=2000), loading._replace(start_time=0, tid=9)]
    assert chart.plot_dataloaders(given, 0, 0) == {"next": [[2, 7, 0], [0, 7, 1]]}
    span = [steps[0].start_time // 1000, steps[0].end_time // 1000, 0]
    assert chart.plot_framework_events(given, 0, 0) == {"step": [span]}
    chart.find_time_annotations([3, 1])
    assert chart.div.text == "Samples 1 to 3"


def test_a_histogram_takes_a_range_before_its_last_timestamp(stored):
    reader = LocalAlgorithmMetricsReader(stored)
    chart = StepHistogram(reader)
    end = chart.last_timestamp
    chart.plot(end - 200_000, end, ["Step:"], show_workers=False)
    within = [e for e in reader.get_events(0, math.inf) if e.end_time >= end - 200_000]
    [seconds] = chart.step_metrics.values()
    assert 0 < len(seconds) == sum(event.event_phase == "step" for event in within) < 60
    chart.update_data(0)
    assert chart.step_metrics == {}


def test_width_and_x_count_points_and_indexes_count_from_the_first_sample(stored):
    system, framework = LocalSystemMetricsReader(stored), LocalAlgorithmMetricsReader(stored)
    assert {len(each.x) for each in traces(StepTimelineChart(framework, 5)).values()} == {5}
    found = TimelineCharts(system, framework, x=5).find_time_annotations([10, 15])
    assert found
    assert found == TimelineCharts(system, framework).find_time_annotations([10, 15])


@pytest.mark.parametrize("pattern", ["CPU", "CPUUtilization-nodeid:host1", "network", "I/O", ".*"])
def test_the_sources_hold_the_lines_that_are_drawn(stored, pattern):
    chart = TimelineCharts(LocalSystemMetricsReader(stored), select_dimensions=[pattern])
    sources = [each for named in chart.sources.values() for each in named.values()]
    assert 0 < len(sources) == len(traces(chart))
    assert ("I/O wait" in {title for title, _ in traces(chart)}) == (pattern in ("I/O", ".*"))


def test_a_heatmaps_members_are_percentages_and_can_be_set(stored):
    chart = Heatmap(reader := LocalSystemMetricsReader(stored), select_dimensions=[".*"])
    assert max(its["total"].max() for its in chart.system_metrics["host1"].values()) <= 100
    assert np.vstack(chart.source.data["image"]).max() <= 100.001
    chart.system_metrics = chart.preprocess_system_metrics([], {})
    assert "host1" not in chart.system_metrics
    chart.update_data()
    with pytest.raises(ValueError, match="none can be added"):
        chart.preprocess_system_metrics(reader.get_events(0, math.inf), chart.system_metrics)
