"""`DistributedOptimizer` for Optax."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax

from .._adapter.gradients import Reduction, check_sums, checked_reduction
from .._adapter.names import GRADIENTS
from .._base.optional import require
from .._comm.compression import Compression, Compressor
from .._comm.process_sets import ProcessSet, global_process_set
from .._comm.reduce_ops import Average
from ._collectives import reduce
from ._summed_once import SumCheck


def DistributedOptimizer(
    optimizer: Any,
    *,
    compression: Compressor = Compression.none,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns a transformation with the same state, whose `update` takes all ranks' gradients."""
    optax = require("optax", "ringfuse.jax.DistributedOptimizer")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(
            f"expected an Optax optimizer, such as optax.adam(1e-3), not {optimizer!r}"
        )
    if isinstance(optimizer.update, _Update):
        raise ValueError("the optimizer is distributed already")
    reduction = checked_reduction(op, gradient_predivide_factor, compression, process_set)
    check_sums(reduction.op, "an Optax optimizer", ValueError)
    inner = optax.with_extra_args_support(optimizer)
    return optax.GradientTransformationExtraArgs(inner.init, _Update(inner.update, reduction))


class _Update:
    def __init__(self, update: Any, reduction: Reduction) -> None:
        self._update, self._reduction = update, reduction
        self._check = SumCheck(reduction)

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if "value_fn" in extra:
            raise NotImplementedError(
                "a line search would run on each rank's own loss, so the ranks would drift apart; "
                "a DistributedOptimizer takes no value_fn"
            )
        reduction = self._reduction
        # Optax's names for the loss and its gradient. A rank's own would give it other steps.
        own: dict[str, Any] = {key: extra[key] for key in ("value", "grad") if key in extra}
        exact = replace(reduction, prescale=1, postscale=1, compression=Compression.none)
        shared = reduce("allreduce", own, None, exact)
        named = jax.tree.leaves_with_path(updates)
        self._check((f"params{jax.tree_util.keystr(path)}", each) for path, each in named)
        updates = reduce("allreduce", updates, f"{GRADIENTS}.jax", reduction)
        return self._update(updates, state, params, **(extra | shared))
