"""Asynchronous operations, known to the program by number."""

from __future__ import annotations

import itertools
from typing import Any, Callable

from ._core import Handle, RingfuseError

_numbers = itertools.count(1)
_pending: dict[int, tuple[Handle, Callable[[], Any]]] = {}


def conclude(handle: Handle | None, blocking: bool, output: Callable[[], Any]) -> Any:
    """The operation's output if `blocking`, or else its number. No handle means that it is done."""
    if handle is None:
        return output()
    if blocking:
        handle.wait()
        return output()
    number = next(_numbers)
    _pending[number] = handle, output
    return number


def poll(handle: int) -> bool:
    """Whether the operation has finished, on a GPU too, so that `synchronize` would not block."""
    entry = _pending.get(handle)
    if entry is None:
        raise ValueError(f"the handle {handle!r} is unknown, or has been synchronized")
    return entry[0].poll()


def synchronize(handle: int) -> Any:
    """Waits for the operation and returns its output, or None for an unknown or spent handle.

    On a GPU it waits only for the launch, and makes the current stream wait for the rest.
    After a `KeyboardInterrupt` the operation goes on, and its handle stays valid.
    """
    entry = _pending.get(handle)
    if entry is None:
        return None
    try:
        entry[0].wait()
    except (RingfuseError, ValueError):
        _pending.pop(handle, None)
        raise
    _pending.pop(handle, None)
    return entry[1]()
