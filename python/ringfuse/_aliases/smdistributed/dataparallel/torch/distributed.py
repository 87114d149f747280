from ringfuse._smddp.torch import *  # noqa: F403
