"""Calls between a job's supervisor and its hosts, over the launcher's authenticated connections."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from .._launch.agent import call_launcher

LINK_VARIABLE = "RINGFUSE_JOB_LINK"
PROCESS_VARIABLE = "RINGFUSE_JOB_PROCESS"


class LinkLost(Exception):
    pass


def call_supervisor(*greeting: object) -> Connection:
    connection = call_launcher(*json.loads(os.environ[LINK_VARIABLE]))
    connection.send(greeting)
    return connection


def report_exception(error: BaseException) -> None:
    report_ending("raised", "".join(traceback.format_exception_only(type(error), error)).strip())


def report_ending(kind: str, text: str) -> None:
    """Returns once the supervisor knows, so that the errors which this one causes come later."""
    with (
        contextlib.suppress(EOFError, OSError, SystemExit),
        call_supervisor(kind, os.environ[PROCESS_VARIABLE], text) as connection,
    ):
        connection.recv()


def serve(connection: Connection, target: object) -> None:
    """Runs the calls of a `Proxy` until it is gone."""
    while True:
        try:
            name, arguments = connection.recv()
        except (EOFError, OSError):
            return
        try:
            result = getattr(target, name)(*arguments)
            if isinstance(result, Iterator):
                for item in result:
                    connection.send(("item", item))
                result = None
            reply = "result", result
        except Exception as error:
            reply = "error", error
        with contextlib.suppress(OSError):
            connection.send(reply)


class Proxy:
    """Has the methods of the object that the other end serves."""

    def __init__(self, connection: Connection, peer: str) -> None:
        self._connection = connection
        self._peer = peer
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: object, each: Callable[[Any], object] = repr) -> Any:
            """`each` is given the items, if the method yields any."""
            with self._lock:
                self._guarded(self._connection.send, (name, arguments))
                while (reply := self._guarded(self._connection.recv))[0] == "item":
                    each(reply[1])
            if reply[0] == "error":
                raise reply[1]
            return reply[1]

        return call

    def _guarded(self, step: Callable[..., Any], *arguments: object) -> Any:
        try:
            return step(*arguments)
        except (EOFError, OSError):
            raise LinkLost(f"lost {self._peer}") from None
