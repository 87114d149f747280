"""The collectives' derivatives: those of the sum of all ranks' outputs, as for `jax.lax.psum`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from .._adapter.gradients import check_differentiable, extreme_of_inputs
from .._comm.reduce_ops import NONLINEAR, Average, Product, Sum
from .._comm.world import rank
from ._primitive import Call, bind, collective_p

_TRANSPOSES = {"allreduce": "allreduce", "allgather": "reducescatter", "alltoall": "alltoall"}


def _jvp(primals: list[Any], tangents: list[Any], *, call: Call) -> Any:
    check_differentiable(call.op)
    outputs = bind(call, list(primals))
    # A rank whose input is a constant never comes here. With other names that is a stall, which is
    # reported, where the peers' calls would pair with its next ones.
    call = replace(call, name=f"{call.name}.grad")
    # Even zeros travel, since another rank's tangent may not be zero.
    real = [i for i, each in enumerate(primals) if jnp.issubdtype(each.dtype, jnp.inexact)]
    dense = [ad.instantiate_zeros(tangents[i]) for i in real]
    if call.op in NONLINEAR and real:
        slopes = _slopes(call, [primals[i] for i in real])
        dense = [slope * tangent for slope, tangent in zip(slopes, dense)]
        call = replace(call, op=Sum)
    found = dict(zip(real, bind(call, dense) if real else ()))
    return outputs, [
        found[i] if i in found else ad.Zero(jax.typeof(output).to_tangent_aval())
        for i, output in enumerate(outputs)
    ]


def _slopes(call: Call, inputs: list[Any]) -> list[Any]:
    """Of Min, Max or Product, by this rank's scaled input."""
    plain = replace(call, kind="allreduce", prescale=1.0, postscale=1.0, wire=0)
    if call.op == Product:
        # Column r leaves out rank r. Dividing the product by the input would fail at a zero.
        is_own = jnp.arange(call.size) == call.place
        columns = [jnp.where(is_own, 1, call.prescale * each[..., None]) for each in inputs]
        return [others[..., call.place] for others in bind(plain, columns)]
    values = jax.lax.stop_gradient(inputs)
    extremes = bind(replace(plain, op=extreme_of_inputs(call.op, call.prescale)), values)
    wins = [(value == extreme).astype(jnp.int32) for value, extreme in zip(values, extremes)]
    ties = bind(replace(plain, op=Sum), wins)  # They share it, as in `jnp.max`.
    return [(won / tied).astype(each.dtype) for won, tied, each in zip(wins, ties, inputs)]


def _transpose(cotangents: list[Any], *inputs: Any, call: Call) -> list[Any]:
    dense = list(map(ad.instantiate_zeros, cotangents))
    if call.kind == "broadcast":
        totals = bind(replace(call, kind="allreduce"), dense)
        # Unlike new zeros, these stay in the graph, so a second derivative reaches every rank.
        found = [jnp.where(rank() == call.root, each, 0) for each in totals]
    elif call.kind == "reducescatter":
        scale = call.prescale * call.postscale / (call.size if call.op == Average else 1)
        gather = Call("allgather", call.name, call.process_set, call.size, call.place)
        found = [scale * each for each in bind(gather, dense)]
    else:
        found = bind(replace(call, kind=_TRANSPOSES[call.kind]), dense)
    return [each if ad.is_undefined_primal(its) else None for each, its in zip(found, inputs)]


def register() -> None:
    ad.primitive_jvps[collective_p] = _jvp
    ad.primitive_transposes[collective_p] = _transpose
