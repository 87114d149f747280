from ringfuse.debugger import SaveConfig, SaveConfigMode  # noqa: F401
