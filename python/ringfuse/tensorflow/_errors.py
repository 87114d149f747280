"""Ringfuse's errors as the types that Horovod's kernels raise in TensorFlow."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import tensorflow as tf

from .._core import RingfuseError, ShutdownError

# An exception in a `py_function` cannot become a FailedPreconditionError. Reading a path below a
# plain file does, and its message quotes the path.
NO_ERROR = "/dev/null"
_LONGEST_MESSAGE = 3500  # In bytes: a longer path is another error.


_Result = TypeVar("_Result")


def call_eagerly(function: Callable[[], _Result]) -> _Result:
    try:
        return function()
    except (RingfuseError, ValueError) as error:
        if isinstance(error, NotImplementedError):
            raise
        kind = tf.errors.InvalidArgumentError
        if isinstance(error, RingfuseError):
            failed = isinstance(error, ShutdownError)
            kind = tf.errors.UnknownError if failed else tf.errors.FailedPreconditionError
        raise kind(None, None, str(error)) from None


def as_path(error: Exception) -> str:
    """In a `py_function`. It raises the errors that TensorFlow gives the right type itself."""
    if not isinstance(error, RingfuseError) or isinstance(
        error, (ShutdownError, NotImplementedError)
    ):
        raise error
    text = str(error).replace("..", ". .").encode()[:_LONGEST_MESSAGE].decode(errors="ignore")
    return f"{NO_ERROR}/\n\n{text}\n\n"


def raise_from_path(path: Any) -> Any:
    """The op that raises what `as_path` made, and does nothing with NO_ERROR."""
    # An assertion, since a read whose contents go unused would be pruned.
    return tf.raw_ops.Assert(condition=tf.equal(tf.io.read_file(path), ""), data=[path])
