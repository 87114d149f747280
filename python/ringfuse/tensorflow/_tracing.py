"""What the adapter needs to know of the graph that is being built."""

from __future__ import annotations

import collections
import re
import weakref
from typing import Any, Callable, TypeVar, cast

import tensorflow as tf

_Function = TypeVar("_Function", bound=Callable[..., Any])

_uses: weakref.WeakKeyDictionary[Any, collections.Counter[str]] = weakref.WeakKeyDictionary()


def unconverted(function: _Function) -> _Function:
    """Keeps AutoGraph out of an entry point, and so out of all that it calls."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


def outermost_graph() -> Any:
    """The function or v1 graph that is being built, with its branches and loops. None if eager."""
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


def _is_captured_value(tensor: Any) -> bool:
    """Such a tensor is named by a count of the process's eager tensors, which timing changes."""
    for outer, inner in getattr(getattr(tensor, "graph", None), "captures", ()):
        if inner is tensor:
            return not tf.is_symbolic_tensor(outer) or _is_captured_value(outer)
    return False


def operation_name(
    name: str | None, kind: str, tensor: Any, ignore_name_scope: bool = False
) -> str | None:
    """What pairs an operation across ranks. In a graph that is Horovod's name for its node."""
    if tf.executing_eagerly():
        return name  # Those without a name pair by their order.
    if name is None:
        label = "captured" if _is_captured_value(tensor) else tensor.name
        name = f"Horovod{kind}_" + re.sub(r"\W", "_", label, flags=re.ASCII)
    if ignore_name_scope:
        name = name.rpartition("/")[2]
    elif scope := tf.compat.v1.get_default_graph().get_name_scope():
        name = f"{scope}/{name}"
    uses = _uses.setdefault(tf.compat.v1.get_default_graph(), collections.Counter())
    uses[name] += 1
    return name if uses[name] == 1 else f"{name}#{uses[name]}"
