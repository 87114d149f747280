from ringfuse.profiler import TimeUnits as TimeUnits
