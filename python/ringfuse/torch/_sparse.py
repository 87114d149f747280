"""The allreduce of sparse tensors, which is an allgather of their entries."""

from __future__ import annotations

import functools
from typing import Callable

import torch
from torch import Tensor

from ringfuse import Average, ProcessSet, Sum, global_process_set, synchronize

from .._comm.operations import grouped_allgather
from .._comm.refusals import keeps_place


@keeps_place("grouped_allgather")
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts the Sum or Average of sparse COO tensors. Ranks that have joined add nothing.

    Returns a function that waits, and returns the result, which may not be coalesced.
    """
    handle, reduce = start_sparse_allreduce(tensor, name, op, process_set)
    return functools.cache(lambda: reduce(*synchronize(handle)))


def start_sparse_allreduce(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet
) -> tuple[int, Callable[[Tensor, Tensor], Tensor]]:
    """A handle, and the function that makes the result of its outputs."""
    if not tensor.is_sparse:
        raise ValueError(f"the tensor must be sparse COO, but its layout is {tensor.layout}")
    if op not in (Average, Sum):
        raise ValueError(f"op is {op!r}, but a sparse allreduce takes only Average and Sum")
    shape, divisor = tensor.shape, (process_set.size() or 1) if op == Average else 1

    def reduce(indices: Tensor, values: Tensor) -> Tensor:
        result = _assemble(indices.t().contiguous(), values, shape)
        if divisor != 1:
            whole = not values.is_floating_point() and not values.is_complex()
            result = result.coalesce() if whole else result  # So that each sum truncates once.
            result._values().div_(divisor, rounding_mode="trunc" if whole else None)
        return result

    entries = [tensor._indices().t(), tensor._values()]
    return grouped_allgather(entries, False, name, process_set, allow_join=True), reduce


def _assemble(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    # Indices from a rank with a larger tensor would corrupt memory. A GPU would have to wait for
    # the check, so there they are trusted.
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=indices.is_cpu)


def no_entries(like: Tensor, sparse_dim: int) -> Tensor:
    """Zeros of the shape of `like`, as a sparse tensor."""
    indices = like.new_empty((sparse_dim, 0), dtype=torch.int64)
    return _assemble(indices, like.new_empty((0, *like.shape[sparse_dim:])), like.shape)
