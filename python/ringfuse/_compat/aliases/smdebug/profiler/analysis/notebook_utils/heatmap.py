from ringfuse.profiler import Heatmap as Heatmap
