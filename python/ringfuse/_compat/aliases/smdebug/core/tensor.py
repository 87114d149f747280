from ringfuse.debugger.trials import StepState  # noqa: F401
