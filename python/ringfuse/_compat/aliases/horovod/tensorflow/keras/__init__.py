from ringfuse.keras import *  # noqa: F403
