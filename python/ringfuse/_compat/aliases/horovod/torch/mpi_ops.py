from ringfuse._compat.horovod import basics as _basics  # noqa: F401
from ringfuse.torch import *  # noqa: F403
