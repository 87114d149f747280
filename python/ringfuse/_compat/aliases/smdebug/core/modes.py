from ringfuse.debugger import modes as ModeKeys  # noqa: F401
