from ringfuse.debugger.rules import *  # noqa: F403
