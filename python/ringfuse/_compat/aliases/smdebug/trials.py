from ringfuse.debugger.trials import *  # noqa: F403
