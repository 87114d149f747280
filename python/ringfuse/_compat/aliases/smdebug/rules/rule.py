from ringfuse.debugger.rules import Rule  # noqa: F401
