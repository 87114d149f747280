"""Reports the exception that ends a training job's script, whose exit may then hang on its peers.

`ringfuse-jobs.pth` imports this, only in the very processes that a job has started.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType


def _report(
    kind: "type[BaseException]", error: BaseException, trace: "TracebackType | None"
) -> None:
    _print(kind, error, trace)
    from ringfuse.jobs._link import report_exception

    report_exception(error)


_print, sys.excepthook = sys.excepthook, _report
