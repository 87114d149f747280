from ringfuse.debugger.tensorflow import *  # noqa: F403
