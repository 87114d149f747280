from ringfuse.profiler import TimelineCharts as TimelineCharts
