"""Tells the debugger, the profiler and the replacement for Gloo when a framework has been imported.

`ringfuse.pth` imports this, only where a variable has turned one of them on.
"""

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_FRAMEWORKS = ("torch", "tensorflow", "keras", "tf_keras")
_importing: "list[str]" = []
_imported: "list[str]" = []


class Finder:
    @classmethod
    def find_spec(cls, name: str, path: None = None, target: None = None) -> "ModuleSpec | None":
        if name not in _FRAMEWORKS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if spec.origin is not None:
                    spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader:
    def __init__(self, loader):
        self._loader = loader

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def exec_module(self, module):
        module.__loader__ = module.__spec__.loader = self._loader
        _importing.append(name := module.__name__)
        began = time.monotonic()
        try:
            self._loader.exec_module(module)
        finally:
            _importing.remove(name)
        _imported.append(name)
        while _imported and not _importing:  # Frameworks import each other, and must all be whole.
            _on_import(_imported.pop(0), began)


def _on_import(name: str, began: float) -> None:
    if name == "torch" and os.environ.get("RINGFUSE_REPLACE"):
        __import__("ringfuse.torch")  # That registers the back end.
    if os.environ.get("RINGFUSE_DEBUG"):
        from ringfuse.debugger._record.automatic import on_import

        on_import(name)
    if os.environ.get("RINGFUSE_PROFILE"):
        from ringfuse.profiler._record.automatic import on_import

        on_import(name, began)


sys.meta_path.insert(0, Finder)
