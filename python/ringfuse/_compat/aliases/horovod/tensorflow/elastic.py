from ringfuse.tensorflow.elastic import *  # noqa: F403
