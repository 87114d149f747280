"""Where the library meets the profiler, which is loaded only if the launcher or a job asks."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._core import Communicator
    from ..profiler._record.recorder import Recorder

VARIABLE = "RINGFUSE_PROFILE"
DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = range(5)  # As in csrc/tracing/phase_timer.h.

recorder: Recorder | None = None


def launch_spec(run: str, config: object, path: str | None) -> str:
    """The value of `VARIABLE`. `config` holds where the file at `path` cannot be read."""
    return json.dumps({"run": run, "config": config, "path": path})


def profiled(join: Callable[[], Communicator]) -> Communicator:
    began, communicator = time.monotonic(), join()
    if os.environ.get(VARIABLE):
        from ..profiler._record.automatic import on_join

        on_join(communicator, began)
    return communicator
