from ringfuse._compat.smddp.tensorflow import *  # noqa: F403
from ringfuse.keras import callbacks, load_model  # noqa: F401
