from ringfuse.profiler import StepHistogram as StepHistogram
