from ringfuse._compat.smddp.torch import *  # noqa: F403
