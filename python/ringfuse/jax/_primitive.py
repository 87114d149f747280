"""The one primitive behind all collectives, and how XLA calls it.

A collective blocks, and XLA may reorder independent calls differently on each rank. So it is an
ordered effect: a token passes from each call to the next, within a program and between programs.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import core, dispatch, effects  # No public module can make an effect ordered.
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .. import _xla
from .._comm.process_sets import ProcessSet, global_process_set, on_drain, watch_communicators
from .._comm.reduce_ops import Adasum, Sum
from .._comm.world import end_after_crash

if jax.__version_info__ < (0, 6, 2):
    raise ImportError(f"ringfuse.jax needs JAX 0.6.2 or later, not {jax.__version__}")

_TARGET = "ringfuse_collective"
BY_ELEMENT = ("allreduce", "broadcast")


@dataclass(frozen=True)
class Call:
    """csrc/bindings/xla/call.cpp reads these."""

    kind: str
    name: str
    process_set: int  # From `key_of`.
    size: int
    place: int  # This rank's, in the set.
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    wire: int = 0
    root: int = 0


class _Collective(effects.Effect):
    def __str__(self) -> str:
        return "Ringfuse"

    # JAX copies effects in some caches, and keeps one token for each that differs.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Collective)

    def __hash__(self) -> int:
        return hash(_Collective)


_EFFECT = _Collective()
for _allowed in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,  # Or a rank that ignores a result would skip its gradient.
):
    _allowed.add_type(_Collective)

collective_p = Primitive("ringfuse")
collective_p.multiple_results = True


def bind(call: Call, arrays: list[Any]) -> list[Any]:
    return list(collective_p.bind(*arrays, call=call))


def key_of(process_set: ProcessSet) -> int:
    """By its members, since a removed set's id is used again."""
    if process_set is global_process_set:
        return 0
    return int.from_bytes(hashlib.sha256(repr(process_set.ranks).encode()).digest()[:7], "big")


def is_eager() -> bool:
    return bool(core.trace_state_clean())


def synchronize() -> None:
    """Waits for this thread's collectives, and raises the error of one that has failed.

    Such an error passes along the token to every later collective, until this has raised it.
    """
    try:
        jax.effects_barrier()
    finally:
        dispatch.runtime_tokens.clear()


def _result_of(call: Call, array: Any) -> Any:
    rows = array.shape[:1]
    if call.kind == "allgather":
        rows = (rows[0] * call.size,)
    elif call.kind == "reducescatter":
        rows = (rows[0] // call.size,)
    return core.ShapedArray(rows + array.shape[1:], array.dtype)


def _abstract_eval(*arrays: Any, call: Call) -> Any:
    return [_result_of(call, array) for array in arrays], {_EFFECT}


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    in_place = range(len(operands) if call.kind in BY_ELEMENT else 0)
    lower = jax.ffi.ffi_lowering(
        _TARGET, has_side_effect=True, operand_output_aliases={i: i for i in in_place}
    )
    with_tokens = context.replace(
        avals_in=[*context.avals_in, core.abstract_token],
        avals_out=[*context.avals_out, core.abstract_token],
    )
    kinds = {int: np.int64, float: np.float64, str: str}
    attributes = {key: kinds[type(value)](value) for key, value in vars(call).items()}
    *results, token = lower(with_tokens, *operands, context.tokens_in.get(_EFFECT), **attributes)
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_EFFECT: token})))
    return results


def _batch(arrays: list[Any], axes: list[int | None], *, call: Call) -> Any:
    """Whichever axis a rank maps over goes to one place, and the rows stay first."""
    if call.op == Adasum:
        raise NotImplementedError("vmap would make Adasum take a batch for one vector; use lax.map")
    place = 0 if call.kind in BY_ELEMENT else 1
    moved = [
        array if axis is None else jax.numpy.moveaxis(array, axis, place)
        for array, axis in zip(arrays, axes)
    ]
    return bind(call, moved), [None if axis is None else place for axis in axes]


collective_p.def_impl(functools.partial(dispatch.apply_primitive, collective_p))
collective_p.def_effectful_abstract_eval(_abstract_eval)
batching.primitive_batchers[collective_p] = _batch
for _platform in "cpu", "cuda":
    mlir.register_lowering(collective_p, _lower, platform=_platform)
jax.ffi.register_ffi_target(_TARGET, _xla.on_cpu, platform="cpu")
jax.ffi.register_ffi_target(_TARGET, _xla.on_gpu, platform="CUDA")
watch_communicators(lambda process_set, its: _xla.set_communicator(key_of(process_set), its))
on_drain.append(synchronize)
atexit.register(end_after_crash)  # Before JAX's own, which waits for every program.
