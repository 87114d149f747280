"""A `GradientTape` whose gradients are those of all ranks."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .._adapter.gradients import (
    Options,
    check_groups,
    checked_reduction,
    note_tape,
    variables_of_layers,
)
from .._comm.compression import Compression, Compressor
from .._comm.process_sets import ProcessSet, global_process_set
from .._comm.reduce_ops import Average
from ._reducer import Reducer
from ._tensors import is_variable
from ._tracing import unconverted


class _DistributedTape(tf.GradientTape):
    """It shares the wrapped tape's state, so either may record."""

    __slots__ = ("_reducer", "_wrapped")

    def __init__(self, wrapped: Any, reducer: Reducer) -> None:
        self.__dict__ = vars(wrapped)  # type: ignore[misc]  # The base class has one.
        self._wrapped, self._reducer = wrapped, reducer

    @unconverted
    def register_local_source(self, source: Any) -> None:
        """Keeps this variable's gradient on its rank."""
        self._reducer.keep_local(source)

    @unconverted
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **options: Any,
    ) -> Any:
        """The reduced gradients: a list for a sequence of sources, or else in their structure."""
        flat = tf.nest.flatten(sources)
        gradients = self._wrapped.gradient(target, flat, output_gradients, **options)
        note_tape()
        reduced = self._reducer.reduce(gradients, flat, use_generic_names)
        if isinstance(sources, (list, tuple)) and len(sources) == len(flat):
            return reduced
        return tf.nest.pack_sequence_as(sources, reduced)

    @unconverted
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Two lists of (variable, gradient): the local variables', and the others'."""
        flat = tf.nest.flatten(sources)
        pairs = list(zip(flat, self.gradient(target, flat, output_gradients, use_generic_names)))
        local = [pair for pair in pairs if self._reducer.is_local(pair[0])]
        return local, [pair for pair in pairs if not self._reducer.is_local(pair[0])]

    # These call `gradient` for each row, and stay on their rank.
    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped.jacobian(*args, **kwargs)

    def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped.batch_jacobian(*args, **kwargs)


@unconverted
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wraps a tape, before or after it records, so that `gradient` reduces over the ranks."""
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"gradtape must be a tf.GradientTape, not {type(gradtape).__name__}")
    check_groups(groups, num_groups, is_variable)
    reduction = checked_reduction(op, gradient_predivide_factor, compression, process_set)
    options = Options(reduction, sparse_as_dense, scale_local_gradients)
    return _DistributedTape(gradtape, Reducer(options, device_dense, device_sparse, tape=True))


@unconverted
def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedGradientTape` that keeps the gradients of `local_layers` on their rank."""
    tape = DistributedGradientTape(
        gradtape,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        num_groups,
        groups,
        process_set,
        scale_local_gradients,
    )
    for variable in variables_of_layers(local_layers):
        tape.register_local_source(variable)
    return tape
