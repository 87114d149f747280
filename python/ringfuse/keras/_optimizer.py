"""`DistributedOptimizer` and `load_model`, with the signatures of `horovod.tensorflow.keras`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._adapter.gradients import (
    Options,
    check_groups,
    checked_passes,
    checked_reduction,
    variables_of_layers,
)
from .._comm.compression import Compression, Compressor
from .._comm.process_sets import ProcessSet, global_process_set
from .._comm.reduce_ops import Average
from ._framework import keras
from ._wrapping import distribute, wrap


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns an optimizer of the same kind that applies the gradients of all ranks."""
    check_groups(groups, num_groups, lambda member: hasattr(member, "assign"))
    options = Options(
        checked_reduction(op, gradient_predivide_factor, compression, process_set),
        sparse_as_dense,
        scale_local_gradients,
        checked_passes(backward_passes_per_step),
        average_aggregated_gradients,
    )
    return wrap(optimizer, options, device_dense, device_sparse)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedOptimizer` that keeps the gradients of `local_layers` on their rank."""
    local = variables_of_layers(local_layers)
    wrapped = DistributedOptimizer(
        optimizer,
        name,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        gradient_predivide_factor,
        op,
        backward_passes_per_step,
        average_aggregated_gradients,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for variable in local:
        wrapped.register_local_var(variable)
    return wrapped


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Compressor = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model, and makes its optimizer distributed, with the state that was saved."""
    known = {kind.__name__: kind for kind in custom_optimizers or ()}
    model = keras.models.load_model(filepath, custom_objects={**known, **(custom_objects or {})})
    if getattr(model, "optimizer", None) is not None:
        options = Options(checked_reduction(Average, 1, compression, global_process_set))
        distribute(model.optimizer, options)
    return model
