"""Reduces a list of gradients in buckets, for a tape or an optimizer."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .._adapter.buckets import divide
from .._adapter.gradients import Options, Reduction, check_registered, check_sums, is_shared
from .._adapter.names import gradients_scope
from .._comm.compression import Compression, is_by_element, quantizes
from .._comm.operations import watchers
from .._comm.process_sets import ProcessSet
from .._comm.reduce_ops import Adasum, Average, Sum
from . import _primitives, _sparse
from ._execution import Node
from ._job_ops import size_in
from ._packing import apart, packed
from ._provenance import (
    OWN_CALL,
    SUMMING_OPTIMIZER,
    TAPE,
    Origin,
    label_gradients,
    note_gradient,
    note_route,
    origin_of,
    origins_of,
    take_note,
)
from ._sparse import divided, is_sparse
from ._summed_once import SumCheck
from ._tensors import bytes_of, device_of, label_of, placed, underlying
from ._tracing import operation_name


class Route(NamedTuple):
    """What remains to be done to one gradient."""

    process_set: ProcessSet | None = None
    again: bool = False  # It is probably equal on all ranks, so an average will not change it.
    is_local: bool = False
    summed: bool | None = None  # What `SumCheck` has to confirm, if anything.


class Reducer:
    def __init__(
        self,
        options: Options,
        device_dense: str = "",
        device_sparse: str = "",
        *,
        tape: bool = False,
    ) -> None:
        self.options = options
        self._devices = device_dense, device_sparse
        self._local: dict[int, Any] = {}
        sums = options.reduction.op == Sum and not options.stays_local
        self._kind = TAPE if tape else SUMMING_OPTIMIZER if sums else None
        self._sum_check = SumCheck(options.reduction.process_set) if sums and not tape else None
        if self._sum_check is not None:
            label_gradients()

    def keep_local(self, variable: Any) -> None:
        self._local[id(underlying(variable))] = variable

    def is_local(self, variable: Any) -> bool:
        return id(underlying(variable)) in self._local

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], generic: bool = False
    ) -> list[Any]:
        """For gradients that go back to the script, and later perhaps to a wrapped optimizer."""
        routes = self.routes(gradients, variables, applying=False)
        reduced = self.follow(routes, gradients, variables, generic)
        for gradient, variable, route in zip(reduced, variables, routes):
            if gradient is not None and route is not None:
                note_gradient(gradient, variable, route.process_set)
        return reduced

    def routes(
        self, gradients: Sequence[Any], variables: Sequence[Any], applying: bool
    ) -> list[Route | None]:
        """None stands for a gradient that is complete."""
        process_set = self.options.reduction.process_set
        check_registered(process_set)
        shared = Route(process_set if is_shared(process_set) else None)

        def route(gradient: Any, variable: Any) -> Route | None:
            if self.options.stays_local:
                return None
            own = Route(is_local=True) if self.is_local(variable) else shared
            if gradient is None:
                return own
            if self._kind:
                note_route(variable, self._kind)
            if not applying:  # It comes straight from a tape.
                return None if origin_of(gradient) else own
            if self._sum_check is not None:
                return _route_of_sum(gradient, variable, own)
            return _route_of_average(gradient, variable, own)

        return list(map(route, gradients, variables))

    def follow(
        self,
        routes: Sequence[Route | None],
        gradients: Sequence[Any],
        variables: Sequence[Any],
        generic: bool = False,
    ) -> list[Any]:
        """`generic` pairs the lists in a graph by their order alone, as eager ones always are."""
        labels = [] if generic or tf.executing_eagerly() else list(map(label_of, variables))
        results = list(gradients)
        travelling = collections.defaultdict(list)
        doubtful: dict[int, bool] = {}
        ranks = functools.cache(lambda: size_in(self.options.reduction.process_set))
        for index, (route, gradient) in enumerate(zip(routes, gradients)):
            if gradient is None:
                continue
            if self.options.sparse_as_dense or not is_sparse(gradient):
                results[index] = gradient = tf.convert_to_tensor(gradient)
            if route is None:
                continue
            if route.summed is not None:
                doubtful[index] = route.summed
            if route.process_set is not None:
                travelling[route._replace(summed=None), is_sparse(gradient)].append(index)
            elif route.is_local and self.options.scale_local_gradients:
                results[index] = divided(gradient, ranks())
        checks = []
        if self._sum_check is not None:
            suspects = [results[i] for i in doubtful], [variables[i] for i in doubtful]
            checks = self._sum_check.require(*suspects, list(doubtful.values()))
        for (route, sparse), indices in travelling.items():
            scope = gradients_scope([sparse, *((i, *labels[i : i + 1]) for i in indices)])
            with tf.device(self._devices[sparse]):
                self._send(route, scope, sparse, indices, results, variables)
        if not checks:
            return results
        with tf.control_dependencies(checks):  # So that nothing is applied if one fails.
            return [None if each is None else tf.identity(each) for each in results]

    def _reduction_for(self, route: Route) -> Reduction:
        reduction = self.options.reduction
        if route.again and route.process_set is not None:
            return dataclasses.replace(reduction, op=Average, process_set=route.process_set)
        return reduction

    def _send(
        self,
        route: Route,
        scope: str,
        sparse: bool,
        indices: list[int],
        results: list[Any],
        variables: Sequence[Any],
    ) -> None:
        """Replaces the `results` at `indices`."""
        reduction = self._reduction_for(route)
        buckets = divide(
            indices[::-1],  # Backward reaches the last variable first.
            lambda index: bytes_of(underlying(variables[index])),
            lambda index: device_of(results[index]),
            self.options.bucket_bytes,
            quantizes(reduction.compression),
        )
        present = _share_present(scope, reduction.process_set) if route.again else None
        for number, bucket in enumerate(buckets):
            name = operation_name(f"{scope}.{number}", "Allreduce", None, ignore_name_scope=True)
            node = Node(name, reduction.process_set, overlaps=number + 1 < len(buckets))
            tensors = [results[index] for index in bucket]
            if sparse:
                check_sums(reduction.op, "a sparse gradient", NotImplementedError)
                reduced = _sparse.allreduce(node, tensors, reduction.op)
            else:
                sources = [variables[index] for index in bucket]
                reduced = _reduce_dense(node, placed(tensors, self._devices[0]), sources, reduction)
            if present is not None:
                reduced = [divided(tensor, present) for tensor in reduced]
            for index, tensor in zip(bucket, reduced):
                results[index] = tensor


def _route_of_average(gradient: Any, variable: Any, own: Route) -> Route | None:
    """A second average changes nothing, so where there is any doubt, it is made."""
    note, origins = take_note(variable), origins_of(gradient)
    if origins <= {Origin.WRAPPER, Origin.OWN_CALL}:
        return None
    if note is None or origins == {Origin.BACKWARD}:
        return own
    if not note.is_of_this_graph and note.process_set is not own.process_set:
        raise ValueError(
            f"cannot tell whether the gradient of {variable.name} has been reduced: in "
            "another function, a wrapped tape kept it local or used another process set. "
            "Give the optimizer the same, or do not wrap it"
        )
    where = note.process_set
    return Route(where, again=True) if where is not None and is_shared(where) else None


def _route_of_sum(gradient: Any, variable: Any, own: Route) -> Route | None:
    """No tape has reduced it, so a note is from this optimizer's `compute_gradients`."""
    note, origins = take_note(variable), origins_of(gradient)
    # A scalar may have been multiplied by a sum, such as a count of samples.
    if (
        not own.is_local
        and Origin.OWN_CALL in origins
        and (len(origins) == 1 or gradient.shape.rank)
    ):
        note_route(variable, OWN_CALL)
    if origins == {Origin.WRAPPER}:
        return None
    if origins == {Origin.BACKWARD}:
        return own
    if own.process_set is None:
        return own if note is None else None
    return own._replace(summed=False) if note is None else Route(summed=True)


def _share_present(scope: str, process_set: ProcessSet) -> Any:
    """Of the ranks, since an average also divides by those that have joined."""
    name = operation_name(f"{scope}.present", "Allreduce", None, ignore_name_scope=True)
    average = Reduction(Average, 1.0, 1.0, Compression.none, process_set)
    return _primitives.allreduce(Node(name, process_set), [tf.ones([], tf.float64)], average)[0]


def _reduce_dense(
    node: Node, gradients: list[Any], variables: list[Any], reduction: Reduction
) -> list[Any]:
    def reduce(tensors: list[Any], members: list[list[int]]) -> list[Any]:
        described = node
        if watchers:
            parts = [(v, g.shape.num_elements() or 0) for v, g in zip(variables, gradients)]
            described = dataclasses.replace(node, contents=[[parts[i] for i in m] for m in members])
        return _primitives.allreduce(described, tensors, reduction, bucket=True)

    by_element = reduction.op != Adasum and is_by_element(reduction.compression)
    return (packed if by_element else apart)(gradients, reduce)
