"""The launcher's part in `ringfuse run --profile`."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

from ..._base.documents import read_json
from ..._base.environment import PROFILE_VARIABLE, profile_spec
from ..._base.optional import require
from ..._launch.plan import Plan
from ..._storage.runs import impatient_store, location, mark_end, refuse_if_finished
from ..._storage.store import Store, StoreError, join
from .._config import PATH_VARIABLE, PYTHON, parse, say
from .._format import MANIFEST, SAMPLES, WORKERS, write_manifest


def check(config: Any) -> tuple[str, ...]:
    """Refuses what cannot work, and returns the warnings."""
    settings = parse(config)
    needed = ["psutil", "pynvml"]
    if PYTHON in settings.windows and settings.windows[PYTHON].profiler == "pyinstrument":
        needed.append("pyinstrument")
    for module in needed if settings.is_on else ():
        if not importlib.util.find_spec(module):  # Importing them would slow the start.
            require(module, "The profiler")
    return settings.warnings


@contextlib.contextmanager
def profiling(
    plan: Plan, folder: str, config_file: str | None, debug: str | None
) -> Iterator[Plan]:
    """Gives the plan with the profiler in it, and marks the run's end however that ends."""
    run = location("--profile", folder)
    if os.path.isfile(run):
        raise ValueError(f"--profile takes a folder, and {folder} is a file")
    path = config_file or os.environ.get(PATH_VARIABLE)
    config = read_json(path) if path else {}
    for warning in check(config):
        say(warning)
    hosts = {
        socket.gethostname() if each.is_local else each.name: each.ranks for each in plan.hosts
    }
    with contextlib.suppress(StoreError):  # The hosts warn of it, and training goes on.
        refuse_if_finished(run)
        write_manifest(run, hosts, debug and location("--debug", debug))
    variables = {
        **plan.variables,
        PROFILE_VARIABLE: profile_spec(run, config, path and os.path.abspath(path)),
    }
    # Not `-m`, which would let a file in the user's directory stand in for a module.
    sampler = f"import sys; del sys.path[0]; from {__package__}.sampler import main; main()"
    try:
        yield dataclasses.replace(
            plan, variables=variables, sidecar=[sys.executable, "-c", sampler]
        )
    finally:
        with contextlib.suppress(OSError):
            if any(impatient_store().find(join(run, part)) for part in (SAMPLES, WORKERS)):
                mark_end(run)
            else:  # The folder can then be used again.
                Store().remove(run, MANIFEST)
                say(f"nothing was recorded in {run}: the run was too short, or on other hosts")
