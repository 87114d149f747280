"""Messages between two ranks. `collectives.py` explains the forms."""

from __future__ import annotations

from typing import Any

from .arrays import as_array
from .handles import conclude
from .opaque import mover_of
from .operations import ASYNC, BLOCKING, IN_PLACE, NEW, Operand, as_rank
from .process_sets import ProcessSet, communicator_of, global_process_set

ANY_SOURCE = -1  # As in the core. Negative tags are the library's own.


def as_natural(number: int, what: str) -> int:
    if as_rank(number, what) < 0:
        raise ValueError(f"invalid {what} {number}: it must not be negative")
    return int(number)


def _send(tensor: Any, blocking: bool, destination: int, tag: int, process_set: ProcessSet) -> Any:
    tensor, terms = as_array(tensor), (as_natural(destination, "rank"), as_natural(tag, "tag"))
    handle = communicator_of(process_set).send(mover_of(tensor).export(tensor), *terms)
    return conclude(handle, blocking, lambda: None)


def _recv(
    tensor: Any,
    in_place: bool,
    blocking: bool,
    source: int | None,
    tag: int,
    process_set: ProcessSet,
) -> Any:
    terms = ANY_SOURCE if source is None else as_natural(source, "rank"), as_natural(tag, "tag")
    operand = Operand(tensor, in_place, find_library=mover_of)
    handle, result = communicator_of(process_set).recv(operand.source, operand.target, *terms)

    def output() -> Any:
        received = operand.finish(result)
        return (received, handle.source()) if source is None else received

    return conclude(handle, blocking, output)


def send(
    tensor: Any, destination: int, tag: int = 0, process_set: ProcessSet = global_process_set
) -> None:
    """Returns once `tensor` may be used again, for which it may wait for the `recv`."""
    _send(tensor, BLOCKING, destination, tag, process_set)


def send_async(
    tensor: Any, destination: int, tag: int = 0, process_set: ProcessSet = global_process_set
) -> int:
    """Starts a `send`."""
    return int(_send(tensor, ASYNC, destination, tag, process_set))


def recv(
    like: Any, source: int | None, tag: int = 0, process_set: ProcessSet = global_process_set
) -> Any:
    """Returns the earliest message of that source and tag, as a new array like `like`.

    With None for a source it takes any rank's, and returns a pair: the array and its sender.
    """
    return _recv(like, NEW, BLOCKING, source, tag, process_set)


def recv_(
    tensor: Any, source: int | None, tag: int = 0, process_set: ProcessSet = global_process_set
) -> Any:
    """`recv` in place."""
    return _recv(tensor, IN_PLACE, BLOCKING, source, tag, process_set)


def recv_async(
    like: Any, source: int | None, tag: int = 0, process_set: ProcessSet = global_process_set
) -> int:
    """Starts a `recv`."""
    return int(_recv(like, NEW, ASYNC, source, tag, process_set))


def recv_async_(
    tensor: Any, source: int | None, tag: int = 0, process_set: ProcessSet = global_process_set
) -> int:
    """Starts a `recv` in place."""
    return int(_recv(tensor, IN_PLACE, ASYNC, source, tag, process_set))
