from ringfuse.profiler import MetricsHistogram as MetricsHistogram
