"""Tells the parts of Ringfuse that a variable turns on when a framework has been imported.

`ringfuse.pth` imports this, only where such a variable is set.
"""

import os
import sys
import time
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_FRAMEWORKS = ("torch", "tensorflow", "keras", "tf_keras")
_BOTOCORE = "botocore.client"
# Of SageMaker's SDK 2 and 3.
TELEMETRY = (
    "sagemaker.telemetry.telemetry_logging",
    "sagemaker.serve.utils.telemetry_logger",
    "sagemaker.core.telemetry.telemetry_logging",
)
_WATCHED = (*_FRAMEWORKS, _BOTOCORE, *TELEMETRY)
_importing: "list[str]" = []  # Frameworks.
_imported: "list[str]" = []


class ImportTime:
    """Of all that the main thread imports, until the profiler has seen a step."""

    is_measured = bool(os.environ.get("RINGFUSE_PROFILE"))
    seconds = 0.0
    depth = 0
    thread = get_ident()

    @classmethod
    def count(cls, work, *arguments):
        if not cls.is_measured or get_ident() != cls.thread:
            return work(*arguments)
        began, before = time.monotonic(), cls.seconds
        cls.depth += 1
        try:
            return work(*arguments)
        finally:
            cls.depth -= 1
            cls.seconds = before + time.monotonic() - began


class Finder:
    @classmethod
    def find_spec(cls, name: str, path: None = None, target: None = None) -> "ModuleSpec | None":
        if name not in _WATCHED and (ImportTime.depth or not ImportTime.is_measured):
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if spec.has_location and hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader:
    def __init__(self, loader):
        self._loader = loader

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def create_module(self, spec):
        return ImportTime.count(self._loader.create_module, spec)

    def exec_module(self, module):
        module.__loader__ = module.__spec__.loader = self._loader
        is_framework = module.__name__ in _FRAMEWORKS
        ImportTime.count(
            self._import_framework if is_framework else self._loader.exec_module, module
        )
        if module.__name__ == _BOTOCORE or module.__name__ in TELEMETRY:
            _on_aws_import(module.__name__)

    def _import_framework(self, module):
        _importing.append(name := module.__name__)
        try:
            self._loader.exec_module(module)
        finally:
            _importing.remove(name)
        _imported.append(name)
        while _imported and not _importing:  # Frameworks import each other, and must all be whole.
            _on_import(_imported.pop(0))


def _on_aws_import(name: str) -> None:
    from ringfuse._base.environment import is_replaced

    if is_replaced("sagemaker") or "ringfuse.jobs" in sys.modules:
        from ringfuse.jobs._api.aws.activation import on_import

        on_import(name)


def _on_import(name: str) -> None:
    if name == "torch" and any(map(os.environ.get, ("RINGFUSE_REPLACE", "RINGFUSE_COMPRESSION"))):
        __import__("ringfuse.torch")  # That registers the back end, and DDP's hook.
    if os.environ.get("RINGFUSE_DEBUG"):
        from ringfuse.debugger._record.automatic import on_import

        on_import(name)
    if os.environ.get("RINGFUSE_PROFILE"):
        from ringfuse.profiler._record.automatic import on_import

        on_import(name)


sys.meta_path.insert(0, Finder)
