from ringfuse._horovod import basics as _basics  # noqa: F401
from ringfuse.tensorflow import *  # noqa: F403
