"""Fast collective communication for data-parallel training, with Horovod's interface."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:
    # On first use, since the processes that only start and watch jobs need neither it nor NumPy.
    def __getattr__(name):
        if not name.startswith("_") or name in ("__all__", "__version__"):
            api = importlib.import_module("._api", __name__)
            globals().update({each: getattr(api, each) for each in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return sorted({*__getattr__("__all__"), *globals()})
