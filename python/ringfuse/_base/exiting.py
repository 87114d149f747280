"""What runs when the process ends."""

from __future__ import annotations

import atexit
import multiprocessing
import threading
from collections.abc import Callable


def at_exit(function: Callable[[], object]) -> Callable[[], None]:
    """As `atexit.register`, which a forked `multiprocessing.Process` skips. Returns its undoing."""

    def call() -> None:
        cancel()
        function()

    def call_in_child() -> None:
        threading._shutdown()  # type: ignore[attr-defined]  # The program's threads come first.
        call()

    def cancel() -> None:
        atexit.unregister(call)
        if finalizer:
            finalizer.cancel()

    atexit.register(call)
    finalizer = None
    if multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        finalizer = Finalize(None, call_in_child, exitpriority=0)
    return cancel
