from ringfuse.keras.elastic import *  # noqa: F403
