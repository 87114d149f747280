"""Stops the SDK's reports of its own use, which it sends without botocore."""

from __future__ import annotations

import importlib
import sys


def turn_off() -> None:
    """In the modules that are loaded, and in the others as they are."""
    for name in importlib.import_module("_ringfuse_capture").TELEMETRY:
        if name in sys.modules:
            turn_off_in(name)


def turn_off_in(name: str) -> None:
    # Its own switch is in a file of the user's, which a session may be told to ignore.
    members = vars(sys.modules[name])
    members["_requests_helper"] = lambda *_, **__: None
    members["resolve_value_from_config"] = lambda *_, **__: True  # Of the opt-out alone.
