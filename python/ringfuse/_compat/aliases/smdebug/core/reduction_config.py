from ringfuse.debugger import ReductionConfig  # noqa: F401
