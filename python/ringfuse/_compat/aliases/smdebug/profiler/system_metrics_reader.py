from ringfuse.profiler import SystemMetricsReader

LocalSystemMetricsReader = S3SystemMetricsReader = SystemMetricsReader
