"""With op=Sum, refuses gradients that the script has summed over the ranks already."""

from __future__ import annotations

import functools
from collections.abc import Iterable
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
from ._collectives import largest_traced, reduce
from ._primitive import is_eager, key_of

_ODD = 0x2C1B3C6D


class SumCheck:
    """As `ringfuse.tensorflow`'s.

    What a rank suspects travels as data, since one rank may trace its step again, and not another.
    """

    def __init__(self, reduction: Reduction) -> None:
        self._own_calls = ReductionLog(reduction.process_set) if reduction.op == Sum else None
        self._max = replace(reduction, op=Max, compression=Compression.none)

    def __call__(self, gradients: Iterable[tuple[str, Any]]) -> None:
        """Each comes after its variable's name."""
        process_set = self._max.process_set
        if self._own_calls is None or size_of(process_set) == 1:
            return
        if not (real := {name: each for name, each in gradients if _is_real(each)}):
            return
        largest = max(self._own_calls.take_largest(), largest_traced[key_of(process_set)])
        values = [jax.lax.stop_gradient(jnp.asarray(each, jnp.float32)) for each in real.values()]
        suspects = [bulk_of(each.shape) <= largest and jnp.any(each) for each in values]
        digests = jnp.stack(list(map(_digest, values)))
        # Of the complements, the largest is that of the smallest.
        facts = jnp.stack([digests, ~digests, jnp.array(suspects, digests.dtype)])
        tops, others, suspected = reduce("allreduce", facts, f"{GRADIENTS}.check", self._max)
        summed = jnp.all(tops == ~others) & (suspected > 0)
        refuse = functools.partial(_refuse, list(real))
        if is_eager():
            refuse(summed)
        else:  # Under `vmap` both branches run, so the callback looks again.
            jax.lax.cond(summed.any(), lambda: jax.debug.callback(refuse, summed), lambda: None)


def _is_real(gradient: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(gradient), jnp.floating))


def _digest(values: Any) -> Any:
    """JAX's integers have 32 bits, where a weighted sum can wrap to 0. So each term is hashed."""
    bits = jnp.where(values == 0, 0, values.view(jnp.uint32)).ravel()
    mixed = (bits ^ (bits >> 16)) + jnp.arange(bits.size, dtype=jnp.uint32) * _ODD
    for _ in range(2):
        mixed *= _ODD
        mixed ^= mixed >> 15
    return mixed.sum(dtype=jnp.uint32).view(jnp.int32)


def _refuse(variables: list[str], summed: Any) -> None:
    if summed.any():
        raise ValueError(second_sum_message(variables[int(summed.argmax())]))
