from importlib import import_module as _import

from ringfuse.keras import *  # noqa: F403
from ringfuse.keras._standalone import DistributedOptimizer  # type: ignore[assignment] # noqa: F401

callbacks = _import(".callbacks", __name__)  # `from . import` would find the name that is there.
