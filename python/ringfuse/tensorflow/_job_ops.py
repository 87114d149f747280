"""Facts about the job as tensors, which a graph reads each time that it runs; and `join`."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from .._comm import world
from .._comm.elastic_client import is_elastic
from .._comm.join import join as join_now
from .._comm.process_sets import ProcessSet, communicator_of, ids_and_ranks, size_of
from . import _errors, _ordering
from ._tracing import unconverted
from ._xla import refuse_xla

_NOT_INITIALIZED, _UNKNOWN_SET = -1, -3


def _scalar(read: Callable[[], int], name: str | None) -> Any:
    if tf.executing_eagerly():
        return _errors.call_eagerly(lambda: tf.constant(read(), tf.int32))
    refuse_xla()

    def attempt() -> tuple[str, int]:
        try:
            return _errors.NO_ERROR, read()
        except Exception as error:
            return _errors.as_path(error), 0

    with tf.device("/CPU:0"):
        path, value = _ordering.call_unordered(attempt, [], [tf.string, tf.int32])
        with tf.control_dependencies([_errors.raise_from_path(path)]):
            return tf.reshape(value, [], name=name)


def _lasting(read: Callable[[], int]) -> Any:
    """A number, or a tensor where a graph may outlive it."""
    return _scalar(read, None) if is_elastic() and not tf.executing_eagerly() else read()


def size_in(process_set: ProcessSet) -> Any:
    return _lasting(lambda: size_of(process_set))


def rank_in(process_set: ProcessSet) -> Any:
    return _lasting(lambda: communicator_of(process_set).rank())


@unconverted
def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The number of ranks in a process set."""

    def size() -> int:
        world.size()  # It raises outside a job.
        if process_set_id not in ids_and_ranks():
            raise ValueError(f"the process set with the id {process_set_id} does not exist")
        return len(ids_and_ranks()[process_set_id])

    return _scalar(size, name)


@unconverted
def rank_op(name: str | None = None) -> Any:
    """`rank()` as a tensor."""
    return _scalar(world.rank, name)


@unconverted
def local_rank_op(name: str | None = None) -> Any:
    """`local_rank()` as a tensor."""
    return _scalar(world.local_rank, name)


@unconverted
def local_size_op(name: str | None = None) -> Any:
    """`local_size()` as a tensor."""
    return _scalar(world.local_size, name)


@unconverted
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """1 if this rank is a member, or else 0; -1 before `init`, and -3 for an unknown set."""

    def included() -> int:
        if not world.is_initialized():
            return _NOT_INITIALIZED
        ranks = ids_and_ranks().get(process_set_id)
        return _UNKNOWN_SET if ranks is None else int(world.rank() in ranks)

    return _scalar(included, name)


@unconverted
def join() -> Any:
    """Says that this rank has run out of data, and returns the last rank to say so."""
    return _ordering.join(lambda: _scalar(join_now, None))
