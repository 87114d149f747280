from ringfuse.keras.callbacks import *  # noqa: F403
