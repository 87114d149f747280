from ringfuse.torch.elastic import *  # noqa: F403

from . import sampler, state  # noqa: F401
