from ringfuse._compat.smddp.tensorflow import *  # noqa: F403
