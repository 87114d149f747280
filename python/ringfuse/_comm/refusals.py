"""Keeps the place of a call that this rank refuses, so that the peers' call fails too.

Otherwise a script that catches the error would pair its next step with the peers' current one.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from .._core import Guarded, RingfuseError
from .process_sets import ProcessSet, communicator_of, global_process_set

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")
Arguments = dict[str, Any]


class Place(NamedTuple):
    """The operation that a call would have submitted first."""

    title: str  # As in an operation's label: "allreduce", or "grouped_allgather".
    name: object = None
    process_set: ProcessSet = global_process_set


def place_of(title: str, arguments: Arguments) -> Place:
    return Place(title, arguments.get("name"), arguments.get("process_set", global_process_set))


def refuse(place: Place, error: BaseException) -> None:
    name = place.name if isinstance(place.name, str) else None
    # With no running job, or no such process set, there is no place to keep.
    with contextlib.suppress(RingfuseError, TypeError, ValueError):
        communicator = communicator_of(place.process_set)
        communicator.refuse(place.title, name, f"{type(error).__name__}: {error}")


def keeps_place(
    where: str | Callable[[Arguments], Place | None],
) -> Callable[[_Function], _Function]:
    """Decorates a function that submits an operation. It has no effect once that has happened.

    `where` is the operation's title, if the function has `name` and `process_set` among its
    parameters. Otherwise it finds the place, if any, in the arguments that the call was given.
    """
    locate = functools.partial(place_of, where) if isinstance(where, str) else where

    def decorate(function: _Function) -> _Function:
        def on_refusal(error: Exception, /, *args: Any, **kwargs: Any) -> None:
            parameters = inspect.signature(function).parameters
            if place := locate({**dict(zip(parameters, args)), **kwargs}):
                refuse(place, error)

        return cast(_Function, functools.update_wrapper(Guarded(function, on_refusal), function))

    return decorate


@keeps_place(lambda given: given["place"])
def keeping_place(place: Place, function: Callable[..., _Result], *args: Any) -> _Result:
    """`keeps_place`, for one call of a function that is no module's."""
    return function(*args)
