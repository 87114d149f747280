from ringfuse.debugger.exceptions import *  # noqa: F403
