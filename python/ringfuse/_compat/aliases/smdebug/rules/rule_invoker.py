from ringfuse.debugger.rules import invoke_rule  # noqa: F401
