"""The arguments of `DistributedOptimizer`, checked."""

from __future__ import annotations

import collections
import hashlib
import math
import operator
import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor

import ringfuse as rf

from .._compression import Compressor, wire_of
from .._reduce_ops import resolve_op
from ._buckets import Reduction

_wrapped: collections.Counter[str] = collections.Counter()


def given_names(named_parameters: Iterable[Any], parameters: list[Tensor]) -> dict[Tensor, str]:
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must be a sequence of tuples (name, parameter), such as "
            "model.named_parameters() gives"
        )
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [str(name) for name, count in counts.items() if count > 1]:
        raise ValueError(f"names in named_parameters must be unique: {', '.join(repeated)}")
    names = {parameter: str(name) for name, parameter in pairs}
    if unnamed := [list(parameter.shape) for parameter in parameters if parameter not in names]:
        raise ValueError(
            f"named_parameters lacks {len(unnamed)} of the optimizer's parameters; the first that "
            f"is not named has the shape {unnamed[0]}"
        )
    return names


def new_scope(names: Iterable[str], process_set: rf.ProcessSet) -> str:
    """A prefix for the optimizer's operations, which its counterpart on each rank also gets.

    Only optimizers with the same names and ranks need to be wrapped in the same order everywhere.
    """
    digest = hashlib.sha256(ascii((sorted(names), process_set.ranks)).encode()).hexdigest()[:8]
    _wrapped[digest] += 1
    return f"optimizer.{digest}.{_wrapped[digest]}"


def checked_passes(passes: int) -> int:
    if operator.index(passes) <= 0:
        raise ValueError(f"backward_passes_per_step must be positive, not {passes}")
    return passes


def check_registered(process_set: rf.ProcessSet) -> None:
    """Otherwise each rank would train alone, unnoticed."""
    rf.size()  # It raises outside a job.
    if not isinstance(process_set, rf.ProcessSet) or process_set.process_set_id is None:
        raise ValueError(f"the process set {process_set} does not exist; see add_process_set")


def checked_reduction(
    op: int, predivide: float, compression: Compressor, process_set: rf.ProcessSet
) -> Reduction:
    op = resolve_op(op, None)
    if predivide != 1 and op != rf.Average:
        raise ValueError("gradient_predivide_factor is not supported with an op other than Average")
    if predivide == 0 or not math.isfinite(predivide):
        raise ValueError(f"gradient_predivide_factor must be finite and not 0, but is {predivide}")
    wire_of(compression)
    check_registered(process_set)
    return Reduction(op, 1 / predivide, float(predivide), compression, process_set)


def check_groups(groups: object, num_groups: int) -> None:
    """Horovod's groups only tune its fusion. Here buckets follow backward, whatever they say."""
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list):
        raise ValueError("groups must be a positive integer, or a list of lists of parameters")
    members = [member for group in groups for member in group]
    if not all(isinstance(member, Tensor) for member in members):
        raise ValueError("the members of groups must be tensors")
    if len(set(members)) < len(members):
        raise ValueError("a parameter may appear only once in groups")
