"""What the debugger's and the profiler's rules share: parameters and verdicts."""
