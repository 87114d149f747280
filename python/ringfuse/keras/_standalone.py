"""Where `horovod.keras` takes its arguments in another order than `horovod.tensorflow.keras`."""

from __future__ import annotations

from typing import Any

from .._comm.compression import Compression, Compressor
from .._comm.reduce_ops import Average
from . import _optimizer, callbacks


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    **options: Any,
) -> Any:
    """`ringfuse.keras.DistributedOptimizer`, whose other arguments go by keyword."""
    first = name, device_dense, device_sparse, compression, sparse_as_dense
    return _optimizer.DistributedOptimizer(
        optimizer,
        *first,
        gradient_predivide_factor,
        op,
        num_groups=num_groups,
        groups=groups,
        **options,
    )


class BestModelCheckpoint(callbacks.BestModelCheckpoint):
    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(monitor, verbose, False, mode, save_freq)
