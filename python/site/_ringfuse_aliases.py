"""Lets `horovod`, `smdebug` and `smdistributed` be Ringfuse's, unless the original is installed.

Under `ringfuse run`, which sets RINGFUSE_ALIASES_FIRST, they win even then.

Every start of Python runs this, through `ringfuse.pth`, so it loads no new module.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class Finder:
    """The last resort. It comes first only to outrank a mere directory of the same name."""

    @classmethod
    def find_spec(cls, name: str, path: None = None, target: None = None) -> "ModuleSpec | None":
        if name not in ("horovod", "smdebug", "smdistributed"):
            return None
        from importlib.machinery import PathFinder
        from importlib.util import find_spec

        others = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        for finder in [] if os.environ.get("RINGFUSE_ALIASES_FIRST") == "1" else others:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None and spec.origin is not None:
                return spec
        ringfuse = find_spec("ringfuse")
        roots = ringfuse.submodule_search_locations if ringfuse else ()
        return PathFinder.find_spec(name, [f"{root}/_compat/aliases" for root in roots])


sys.meta_path.insert(0, Finder)
