"""Reports the exception that ends a training job's script, whose exit may then hang on its peers.

`ringfuse.pth` imports this, only in a job's processes.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType


def _report(
    kind: "type[BaseException]", error: BaseException, trace: "TracebackType | None"
) -> None:
    _print(kind, error, trace)
    from ringfuse._base.procfs import is_shell
    from ringfuse._launch.rank_client import report_exception

    if os.getsid(0) == os.getpid() or is_shell(os.getppid()):  # A script hears of its own children.
        report_exception(error)


_print, sys.excepthook = sys.excepthook, _report
