"""The collectives on pytrees. Shapes are the same on all ranks, since XLA needs to know them."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any, Callable, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._adapter.gradients import Reduction, note_tape
from .._adapter.reduction_log import bulk_of, note_reduction
from .._comm.compression import Compression, Compressor, all_compressed
from .._comm.process_sets import ProcessSet, communicator_of, global_process_set
from .._comm.reduce_ops import Average, resolve_op
from .._comm.refusals import Arguments, Place, keeps_place
from .._comm.world import rank
from .._core import note_submission
from . import _derivatives
from ._primitive import BY_ELEMENT, Call, bind, is_eager, key_of, synchronize

Tree = TypeVar("Tree")

# Calls pair by their order. With a name they are apart from the unnamed ones that Python makes
# while a program still runs.
_UNNAMED = "jax"
# By process set, the bulk of the script's largest traced allreduce, which may run at any time.
largest_traced: dict[int, float] = collections.defaultdict(float)

_derivatives.register()


def _first_operation(kind: str, options: Arguments) -> Place | None:
    if not is_eager():  # A trace that fails has called nothing.
        return None
    synchronize()
    name = options.get("name") if isinstance(options.get("name"), str) else None
    name, count = name or _UNNAMED, len(jax.tree.leaves(options.get("tree")))
    process_set = options.get("process_set", global_process_set)
    if kind in ("allreduce", "reducescatter"):
        return Place(f"grouped_{kind}", name, process_set)
    return Place(kind, f"{name}.1_of_{count}" if count > 1 else name, process_set)


def _bind(call: Call, arrays: list[Any]) -> list[Any]:
    for array in arrays:
        if _is_narrow(array) or _is_key(array):
            raise TypeError(f"{call.kind} cannot take the dtype {array.dtype}; cast it first")
    note_submission()  # XLA may make it on another thread.
    return bind(call, arrays)


def _call(kind: str, name: str | None, process_set: ProcessSet, **terms: Any) -> Call:
    if not isinstance(name, (str, type(None))):
        raise TypeError(f"name must be a string, not {name!r}")
    its = communicator_of(process_set)
    return Call(kind, name or _UNNAMED, key_of(process_set), its.size(), its.rank(), **terms)


def _on_leaves(function: Callable[[list[Any]], list[Any]], tree: Tree) -> Tree:
    """The gradient of an integer has no values, and stays as it is."""
    leaves, structure = jax.tree.flatten(tree)
    sent = [i for i, leaf in enumerate(leaves) if getattr(leaf, "dtype", 0) != jax.dtypes.float0]
    for i, result in zip(sent, function([jnp.asarray(leaves[i]) for i in sent]) if sent else ()):
        leaves[i] = result
    result_tree: Tree = jax.tree.unflatten(structure, leaves)
    return result_tree


def _move(call: Call, tree: Tree) -> Tree:
    """For those that compute nothing, and so take any dtype."""

    def move(arrays: list[Any]) -> list[Any]:
        _check_rows(call, arrays)
        return list(map(_unpacked, _bind(call, list(map(_packed, arrays))), arrays))

    return _on_leaves(move, tree)


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _is_narrow(array: Any) -> bool:
    """Such as float8 and int4, which the core lacks. bfloat16 holds them exactly."""
    return bool(array.dtype.itemsize == 1 and array.dtype not in (bool, jnp.int8, jnp.uint8))


def _packed(array: Any) -> Any:
    if _is_key(array):
        return jax.random.key_data(array)
    return array.astype(jnp.bfloat16) if _is_narrow(array) else array


def _unpacked(array: Any, like: Any) -> Any:
    if _is_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return array.astype(like.dtype)


def _check_rows(call: Call, arrays: list[Any]) -> None:
    for array in arrays if call.kind not in BY_ELEMENT else ():
        if not array.ndim:
            raise ValueError(f"{call.kind} needs arrays with rows, not a scalar; use x[None]")
        if call.kind != "allgather" and len(array) % call.size:
            raise ValueError(
                f"{call.kind} cannot divide {len(array)} rows equally among {call.size} ranks"
            )


def reduce(kind: str, tree: Tree, name: str | None, reduction: Reduction) -> Tree:
    scales = {"prescale": float(reduction.prescale), "postscale": float(reduction.postscale)}
    call = _call(kind, name, reduction.process_set, op=int(reduction.op), **scales)

    def run(arrays: list[Any]) -> list[Any]:
        _check_rows(call, arrays)
        return all_compressed(
            reduction.compression, arrays, lambda sent, wire: _bind(replace(call, wire=wire), sent)
        )

    return _on_leaves(run, tree)


@keeps_place(functools.partial(_first_operation, "allreduce"))
def allreduce(
    tree: Tree,
    *,
    op: int = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Combines each leaf over the ranks. The whole tree is one fused operation."""
    if any(jnp.ndim(leaf) for leaf in jax.tree.leaves(tree)):
        note_tape()  # To Keras's `fit`, these may be the gradients of the script's own step.
    terms = resolve_op(op, None), prescale_factor, postscale_factor, compression, process_set
    result = reduce("allreduce", tree, name, Reduction(*terms))
    leaves = jax.tree.leaves(result)
    if is_eager():
        note_reduction(leaves, name, process_set)
    else:
        key = key_of(process_set)
        largest_traced[key] = max([largest_traced[key], *(bulk_of(each.shape) for each in leaves)])
    return result


@keeps_place(functools.partial(_first_operation, "reducescatter"))
def reducescatter(
    tree: Tree,
    *,
    op: int = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Returns this rank's rows of each leaf's allreduce."""
    terms = resolve_op(op, None), prescale_factor, postscale_factor, compression, process_set
    return reduce("reducescatter", tree, name, Reduction(*terms))


@keeps_place(functools.partial(_first_operation, "allgather"))
def allgather(
    tree: Tree, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tree:
    """Joins all ranks' rows of each leaf."""
    return _move(_call("allgather", name, process_set), tree)


@keeps_place(functools.partial(_first_operation, "alltoall"))
def alltoall(
    tree: Tree, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tree:
    """Sends each rank an equal share of each leaf's rows, and joins those that come."""
    return _move(_call("alltoall", name, process_set), tree)


@keeps_place(functools.partial(_first_operation, "broadcast"))
def broadcast(
    tree: Tree,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Returns the root's tree. In a process set too, `root_rank` is a rank of the whole job."""
    return _move(_call("broadcast", name, process_set, root=operator.index(root_rank)), tree)


def broadcast_parameters(
    tree: Tree, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> Tree:
    """Returns the root's parameters, or any other state.

    Horovod's scripts drop the result, so outside a trace the dicts and lists in `tree` get it too.
    Of its other leaves that differ from the root's, a JAX array is deleted, as if donated, and
    anything else is an error.
    """
    result = broadcast(tree, root_rank, process_set=process_set)
    if is_eager() and rank() != root_rank:  # The root keeps its own, which JAX may have narrowed.
        _write_into(tree, result)
        _delete_stale(tree, result)
    return result


def _is_mutable(node: Any) -> bool:
    return isinstance(node, (MutableMapping, list))


def _write_into(tree: Any, result: Any) -> None:
    """Reaches the dicts and lists inside any node, such as Flax's `TrainState`."""
    for old, new in zip(*(jax.tree.leaves(each, is_leaf=_is_mutable) for each in (tree, result))):
        if _is_mutable(old):
            for key in range(len(old)) if isinstance(old, list) else old:
                _write_into(old[key], new[key])
                if not _is_mutable(old[key]):
                    old[key] = new[key]


def _delete_stale(tree: Any, result: Any) -> None:
    """Training on what `_write_into` could not reach must fail, and not give other weights."""
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(result))
    stale = [old for old, new in pairs if _differ(old, new)]  # First, as one may be two leaves.
    if not all(isinstance(each, jax.Array) for each in stale):
        raise TypeError(
            "broadcast_parameters cannot replace a NumPy value or a number that is in no dict or "
            "list, and one differs from the root's. Use the result of broadcast(tree, root_rank)"
        )
    for each in stale:
        each.delete()


def _differ(old: Any, new: Any) -> bool:
    """By their bytes, so that NaNs are equal."""
    if old is new:
        return False
    first, second = (np.asarray(_packed(jnp.asarray(each))).tobytes() for each in (old, new))
    return first != second
