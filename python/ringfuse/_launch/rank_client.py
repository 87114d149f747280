"""A rank's side of its connections to the launcher, which the agent on its host relays.

RINGFUSE_AGENT names an abstract Unix socket, which admits only the job's user. Each message, either
way, is a line of JSON: `[kind, detail]`. csrc/control/agent_client.cpp speaks the same protocol.

| A rank sends | Detail | The reply |
|---|---|---|
| `secret` | | `secret`, with the job's |
| `allgather` | `members`, and `payload` in hex | `gathered`, or `called off` |
| `open store` | | `store`, with its number |
| `store` | That number, a call, a key and values | `store`, with the result |
| `failure` | `cause`, and its `text` or `status` | `noted` |

A cause is `exception`, `exit`, `peer` or `silent peer`. An elastic job's worker keeps one
connection open, for the further kinds in `_comm/elastic_client.py`.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import traceback
from typing import Any

REMOVED, ADDED = 1, 2  # The bits of `hosts updated`, as in Horovod's `HostUpdateResult`.
_SECONDS_TO_REPORT = 2
_LONGEST_TEXT = 1 << 14


def encode(kind: str, detail: object) -> bytes:
    return json.dumps([kind, detail]).encode() + b"\n"


def connect() -> socket.socket:
    link = socket.socket(socket.AF_UNIX)
    try:
        link.connect(f"\0{os.environ.get('RINGFUSE_AGENT')}")
    except OSError:
        link.close()
        raise
    return link


def ask(kind: str, detail: object = None) -> Any:
    """Returns the reply's detail."""
    with connect() as link, link.makefile("rb") as replies:
        link.sendall(encode(kind, detail))
        if not (line := replies.readline()):
            raise ConnectionError("the launcher has gone")
        return json.loads(line)[1]


def report_failure(cause: str, **details: object) -> None:
    """Returns once the launcher knows, so that the errors which this one causes come later."""
    with contextlib.suppress(OSError), connect() as link:
        link.settimeout(_SECONDS_TO_REPORT)
        link.sendall(encode("failure", {"cause": cause, **details}))
        link.recv(1)


def report_exception(error: BaseException) -> None:
    """For one that nothing caught: the exit that should follow may wait for a peer or a thread."""
    text = "".join(traceback.format_exception_only(type(error), error)).strip()
    report_failure("exception", text=text[:_LONGEST_TEXT])
