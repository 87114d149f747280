"""Turns on csrc/port_guard in a process, whose TCP ports then take only the job's own calls."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path

PEERS_VARIABLE = "RINGFUSE_ALLOWED_PEERS"
DAEMONS_VARIABLE = "RINGFUSE_GUARD_DAEMONS"


def guard_variables(
    given: Mapping[str, str], peers: Iterable[str] = (), loopback_ports: Iterable[int] = ()
) -> dict[str, str]:
    """What to change in the environment `given`. Loopback, and its own peers, are added."""
    invited = given.get(PEERS_VARIABLE, "").replace(",", " ").split()
    core = find_spec("ringfuse._core")  # Importing it would take longer.
    assert core is not None and core.origin is not None  # noqa: PT018
    library = Path(core.origin).parent / "lib/libringfuse_port_guard.so"
    additions = {"LD_PRELOAD": str(library)}
    if " " in str(library):  # It would end the name, and cannot be escaped.
        additions = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return {
        **{k: os.pathsep.join(filter(None, (given.get(k), v))) for k, v in additions.items()},
        PEERS_VARIABLE: ",".join(dict.fromkeys(("127.0.0.1", *peers, *invited))),
        "RINGFUSE_LOOPBACK_PORTS": ",".join(map(str, loopback_ports)),
    }
