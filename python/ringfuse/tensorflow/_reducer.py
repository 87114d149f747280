"""Reduces a list of gradients in buckets, for a tape or an optimizer."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .._buckets import divide
from .._compression import wire_of
from .._gradients import Options, Reduction, check_registered, check_sums, is_shared
from .._names import gradients_scope
from .._operations import watchers
from .._process_sets import ProcessSet
from .._reduce_ops import Adasum, Average
from . import _primitives, _sparse
from ._execution import Node
from ._packing import apart, packed
from ._provenance import State, examine, note_gradient
from ._sparse import divided, is_sparse
from ._tensors import bytes_of, device_of, label_of, placed, underlying
from ._tracing import operation_name


class Route(NamedTuple):
    """What remains to be done to one gradient."""

    process_set: ProcessSet | None = None
    again: bool = False  # It is probably equal on all ranks, so an average will not change it.
    divisor: int = 1


class Reducer:
    def __init__(self, options: Options, device_dense: str = "", device_sparse: str = "") -> None:
        self.options = options
        self._devices = device_dense, device_sparse
        self._local: dict[int, Any] = {}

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
        local = Route(divisor=self.options.local_divisor())

        def route(gradient: Any, variable: Any) -> Route | None:
            if self.options.stays_local:
                return None
            state, where = State.FRESH, None
            if gradient is not None:
                state, where = examine(gradient, variable, applying)
            own = local if self.is_local(variable) else shared
            if state in (State.FRESH, State.REDUCED):
                return own if state is State.FRESH else None
            if state is State.PERHAPS_REDUCED and where is not own.process_set:
                raise ValueError(
                    f"cannot tell whether the gradient of {variable.name} has been reduced: in "
                    "another function, a wrapped tape kept it local or used another process set. "
                    "Give the optimizer the same, or do not wrap it"
                )
            return Route(where, again=True) if where is not None and is_shared(where) else None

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
        for index, (route, gradient) in enumerate(zip(routes, gradients)):
            if gradient is None:
                continue
            if self.options.sparse_as_dense or not is_sparse(gradient):
                results[index] = gradient = tf.convert_to_tensor(gradient)
            if route is not None and route.process_set is not None:
                travelling[route, is_sparse(gradient)].append(index)
            elif route is not None:
                results[index] = divided(gradient, route.divisor)
        for (route, sparse), indices in travelling.items():
            scope = gradients_scope([sparse, *((i, *labels[i : i + 1]) for i in indices)])
            with tf.device(self._devices[sparse]):
                self._send(route, scope, sparse, indices, results, variables)
        return results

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
        )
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
            for index, tensor in zip(bucket, reduced):
                results[index] = tensor


def _reduce_dense(
    node: Node, gradients: list[Any], variables: list[Any], reduction: Reduction
) -> list[Any]:
    def reduce(tensors: list[Any], members: list[list[int]]) -> list[Any]:
        described = node
        if watchers:
            parts = [(v, g.shape.num_elements() or 0) for v, g in zip(variables, gradients)]
            described = dataclasses.replace(node, contents=[[parts[i] for i in m] for m in members])
        return _primitives.allreduce(described, tensors, reduction, bucket=True)

    by_element = reduction.op != Adasum and wire_of(reduction.compression) is not None
    return (packed if by_element else apart)(gradients, reduce)
