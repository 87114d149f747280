"""Asynchronous operations, known to the program by number."""

from __future__ import annotations

from typing import Any, Callable

from .. import _core
from .._core import Handle


def conclude(handle: Handle | None, blocking: bool, output: Callable[[], Any]) -> Any:
    """The operation's output if `blocking`, or else its number. No handle means that it is done."""
    if handle is None:
        return output()
    if blocking:
        handle.wait()
        return output()
    return _core.number(handle, output)


def poll(handle: int) -> bool:
    """Whether the operation has finished, on a GPU too, so that `synchronize` would not block."""
    return _core.poll(handle)


def synchronize(handle: int) -> Any:
    """Waits for the operation and returns its output, or None for an unknown or spent handle.

    On a GPU it waits only for the launch, and makes the current stream wait for the rest.
    After a `KeyboardInterrupt` the operation goes on, and its handle stays valid.
    """
    return _core.synchronize(handle)
