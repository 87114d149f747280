"""With op=Sum, refuses gradients that the script has summed over the ranks already."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from .._adapter.gradients import Reduction, second_sum_message
from .._adapter.names import GRADIENTS
from .._adapter.reduction_log import ReductionLog, bulk_of
from .._comm.compression import Compression
from .._comm.process_sets import size_of
from .._comm.reduce_ops import Max, Sum
from ._collectives import reduce
from ._primitive import is_eager


class SumCheck:
    """As `ringfuse.tensorflow`'s. It adds nothing to a step whose script reduces only scalars."""

    def __init__(self, reduction: Reduction) -> None:
        self._own_calls = ReductionLog(reduction.process_set) if reduction.op == Sum else None
        self._max = replace(reduction, op=Max, compression=Compression.none)

    def __call__(self, gradients: Mapping[str, Any]) -> None:
        """`gradients` are by their variables' names."""
        largest = self._own_calls.take_largest() if self._own_calls else 0
        real = {name: each for name, each in gradients.items() if _is_real(each)}
        suspects = [name for name, each in real.items() if bulk_of(jnp.shape(each)) <= largest]
        if not suspects or size_of(self._max.process_set) == 1:
            return
        digests = jnp.stack(list(map(_digest, real.values())))
        # Of the complements, the largest is that of the smallest.
        tops, others = reduce("allreduce", [digests, ~digests], f"{GRADIENTS}.check", self._max)
        is_summed = jnp.all(tops == ~others) & jnp.any(tops)
        refuse = functools.partial(_refuse, suspects[0])
        if is_eager():
            refuse(is_summed)
        else:  # Under `vmap` both branches run, so the callback looks again.
            jax.lax.cond(is_summed, lambda: jax.debug.callback(refuse, is_summed), lambda: None)


def _is_real(gradient: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(gradient), jnp.floating))


def _digest(gradient: Any) -> Any:
    values = jax.lax.stop_gradient(jnp.asarray(gradient, jnp.float32))
    return jnp.where(values == 0, 0, values.view(jnp.int32)).sum(dtype=jnp.int32)


def _refuse(variable: str, is_summed: Any) -> None:
    if is_summed:
        raise ValueError(second_sum_message(variable))
