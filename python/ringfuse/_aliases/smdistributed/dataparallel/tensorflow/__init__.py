from ringfuse._smddp.tensorflow import *  # noqa: F403
