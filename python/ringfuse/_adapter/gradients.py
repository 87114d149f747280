"""How an optimizer or a tape combines gradients, from its arguments. All adapters share this."""

from __future__ import annotations

import math
import operator
import warnings
from dataclasses import dataclass
from typing import Any, Callable

from .._comm.compression import Compressor, for_gradients
from .._comm.elastic_client import is_elastic
from .._comm.process_sets import ProcessSet, exists, size_of
from .._comm.reduce_ops import Adasum, Average, Max, Min, Sum, resolve_op
from .._comm.world import is_initialized, size

# A gradient's digest weighs its elements by their places, modulo this prime, so that it differs
# between ranks that have the same values in other places.
DIGEST_PERIOD = 8191
tapes_used = 0  # How often a wrapped tape has given gradients, or been traced to.


def note_tape() -> None:
    global tapes_used
    tapes_used += 1


@dataclass(frozen=True)
class Reduction:
    """How tensors are combined over the ranks."""

    op: int
    prescale: float
    postscale: float
    compression: Compressor
    process_set: ProcessSet

    @property
    def terms(self) -> tuple[int, float, float, ProcessSet]:
        """In the order that `operations.py` takes them."""
        return self.op, self.prescale, self.postscale, self.process_set


@dataclass(frozen=True)
class Options:
    """For the adapters that are handed finished gradients: TensorFlow's and Keras's."""

    reduction: Reduction
    sparse_as_dense: bool = False
    scale_local_gradients: bool = True
    passes_per_step: int = 1
    average_passes: bool = False
    bucket_bytes: int | None = None
    stays_local: bool = False  # Passes are added up, but nothing is reduced.


def is_shared(process_set: ProcessSet) -> bool:
    """Whether this rank has anyone to reduce with, or may have by the time that a graph runs."""
    is_member = is_initialized() and bool(process_set.included())
    return is_member and (size_of(process_set) > 1 or is_elastic())


def check_registered(process_set: ProcessSet) -> None:
    """Otherwise each rank would train alone, unnoticed."""
    size()  # It raises outside a job.
    if not isinstance(process_set, ProcessSet) or not exists(process_set):
        raise ValueError(f"the process set {process_set} does not exist; see add_process_set")


def checked_passes(passes: int) -> int:
    if operator.index(passes) <= 0:
        raise ValueError(f"backward_passes_per_step must be positive, not {passes}")
    return passes


def checked_reduction(
    op: int, predivide: float, compression: Compressor, process_set: ProcessSet
) -> Reduction:
    op = resolve_op(op, None)
    if predivide != 1 and op != Average:
        raise ValueError("gradient_predivide_factor is not supported with an op other than Average")
    if predivide == 0 or not math.isfinite(predivide):
        raise ValueError(f"gradient_predivide_factor must be finite and not 0, but is {predivide}")
    return Reduction(op, 1 / predivide, float(predivide), for_gradients(compression), process_set)


def check_sums(op: int, what: str, error: type[Exception]) -> None:
    if op not in (Average, Sum):
        raise error(f"{what} supports only op=Average and op=Sum")


def check_groups(groups: object, num_groups: int, is_parameter: Callable[[object], bool]) -> None:
    """Horovod's groups only tune its fusion. Here buckets follow backward, whatever they say."""
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list):
        raise ValueError("groups must be a positive integer, or a list of lists of parameters")
    members = [member for group in groups for member in group]
    if not all(map(is_parameter, members)):
        raise ValueError("the members of groups must be tensors")
    if len(set(map(id, members))) < len(members):
        raise ValueError("a parameter may appear only once in groups")


def variables_of_layers(layers: Any) -> list[Any]:
    """For `local_layers`: None, a Keras layer, or a list of them."""
    given = [] if layers is None else layers if isinstance(layers, (list, tuple)) else [layers]
    if not all(hasattr(layer, "trainable_weights") for layer in given):
        raise ValueError(f"local_layers must be a Keras layer or a list of them, not {layers!r}")
    return [variable for layer in given for variable in layer.trainable_weights]


def check_differentiable(op: int) -> None:
    if op == Adasum:
        raise NotImplementedError(
            "an allreduce with op=Adasum has no gradient; detach its input, or use another op"
        )


def extreme_of_inputs(op: int, prescale: float) -> int:
    """Min or Max, whichever picks the input that won. A negative prescale swaps them."""
    return op if prescale > 0 else Min if op == Max else Max


def two_routes_message(variable: str, other_route: str) -> str:
    return (
        f"with op=Sum, the gradient of {variable} would count twice: both the DistributedOptimizer "
        f"and {other_route} reduce it. Keep only one of the two"
    )


def second_sum_message(variable: str) -> str:
    evidence = "the gradients are the same on all ranks, after an allreduce of the script's own"
    return f"{two_routes_message(variable, 'the script')} ({evidence})"


def mixed_sum_message(variable: str) -> str:
    return (
        f"with op=Sum, the gradient of {variable} is neither a sum nor a rank's own: "
        "compute_gradients summed it, but now it differs between the ranks. Put every term in the "
        "loss, or take all gradients from a plain tape"
    )
