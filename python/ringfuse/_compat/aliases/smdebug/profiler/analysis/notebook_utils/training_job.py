from ringfuse.profiler import TrainingJob as TrainingJob
