"""The launcher's part in `ringfuse run --debug`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..._base.documents import read_json
from ..._base.environment import DEBUG_VARIABLE
from ..._storage.runs import impatient_store, location, mark_end, refuse_if_finished
from ..._storage.store import StoreError, join
from .._config import for_runner
from .recorder import say


@contextlib.contextmanager
def capturing(folder: str, config_file: str | None) -> Iterator[dict[str, str]]:
    """Gives the ranks' variables, and marks the run's end however they end."""
    run = location("--debug", folder)
    variables = {DEBUG_VARIABLE: for_runner(read_json(config_file) if config_file else {}, run)}
    with contextlib.suppress(StoreError):  # The ranks warn of it, and training goes on.
        refuse_if_finished(run)
    try:
        yield variables
    finally:
        with contextlib.suppress(OSError):
            if impatient_store().find(join(run, "collections")):
                mark_end(run)
            else:  # With no marker, the folder can be used again.
                say(
                    f"nothing was saved to {run}. That needs a step of PyTorch, Keras or a "
                    "GradientTape, in a Python that has Ringfuse, and a folder that all hosts share"
                )
