from ringfuse.debugger.torch import *  # noqa: F403
