"""Calls a training function again after each change of the ranks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .._adapter.names import remember_scopes
from .._comm import elastic_client, world
from .._comm.process_sets import on_reset
from .._comm.reduce_ops import Max
from .._comm.reductions import allreduce
from .._core import RingfuseError, ShutdownError
from ._state import HostsUpdatedInterrupt, State, confirm_gpu_work

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Wraps `func(state, ...)`. If a rank is lost, the rest start it again from the last commit.

    When ranks come or are taken away, all start it again from where they are.
    """

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> _Result:
        rewind_scopes = remember_scopes()
        was_reset, must_restore, must_sync = False, False, True
        elastic_client.send_to_launcher("training", True)
        while True:
            try:
                if must_restore:
                    state.restore()
                if was_reset:
                    state.on_reset()
                # Some ranks may have been interrupted while others saw a failure.
                if allreduce(int(must_sync), name="elastic.sync", op=Max):
                    state.sync()
                    confirm_gpu_work()
                    state.save()
                    elastic_client.send_to_launcher("has state")
                result = func(state, *args, **kwargs)
                elastic_client.send_to_launcher("training", False)
                return result
            except HostsUpdatedInterrupt as interrupt:
                state.save()  # A script may check for hosts between its commits.
                must_restore, must_sync = False, not interrupt.skip_sync
            except Exception as error:
                if not (elastic_client.is_elastic() and _is_a_loss_of_ranks(error)):
                    raise
                if world.current is not None and world.current.ended_by_stall():
                    elastic_client.end_the_job(error)
                    raise
                must_restore = must_sync = True
            world.shutdown()
            world.init()
            rewind_scopes()
            for callback in list(on_reset):
                callback()
            was_reset = True

    return wrapper


def _is_a_loss_of_ranks(error: Exception) -> bool:
    """A mismatch is not: it would come again after every reset."""
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow is not None and isinstance(error, tensorflow.errors.OpError):
        return "Ringfuse has been shut down" in str(error)
    return type(error) in (RingfuseError, ShutdownError)
