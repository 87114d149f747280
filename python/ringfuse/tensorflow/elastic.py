"""Elastic training for TensorFlow, with the interface of `horovod.tensorflow.elastic`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from ..elastic import run
from ..elastic._variables import VariableState
from ._broadcast import broadcast_variables
from ._tensors import underlying

__all__ = ["TensorFlowKerasState", "TensorFlowState", "run"]  # noqa: F822 - from `__getattr__`


class TensorFlowState(VariableState):
    """Variables, by default those of a v1 graph, and the values of the other keywords."""

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        is_eager = tf.executing_eagerly()
        self.session = session or tf.compat.v1.get_default_session()
        if is_eager and variables is None:
            raise ValueError("give the variables: eager execution keeps no list of them")
        if not is_eager and self.session is None:
            raise ValueError("the state of a v1 graph needs its session")
        self.variables = list(tf.compat.v1.global_variables() if variables is None else variables)
        self._is_eager = is_eager
        super().__init__(**kwargs)
        # Made once, since the graph may be finalized.
        self._broadcast_op = None if is_eager else broadcast_variables(self._list(), 0)

    def _list(self) -> list[Any]:
        found = map(underlying, [*self.variables, *self._given_variables()])
        return list({id(each): each for each in found}.values())

    def _read(self, variables: list[Any]) -> list[Any]:
        if self._is_eager:
            return [variable.read_value() for variable in variables]
        return list(self.session.run(variables))

    def _write(self, variables: list[Any], values: list[Any]) -> None:
        if self._is_eager:
            return super()._write(variables, values)
        initializers = [variable.initializer for variable in variables]
        self.session.run(initializers, {op.inputs[1]: v for op, v in zip(initializers, values)})

    def _broadcast(self, variables: list[Any]) -> None:
        if self._is_eager:
            broadcast_variables(variables, 0)
        else:
            self.session.run(self._broadcast_op)


def __getattr__(name: str) -> Any:
    """On first use, since `ringfuse.keras` imports this package."""
    if name != "TensorFlowKerasState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..keras.elastic import KerasState

    class TensorFlowKerasState(KerasState):
        """`KerasState`, with one more argument that Keras no longer needs."""

        def __init__(
            self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
        ) -> None:
            super().__init__(model, optimizer, **kwargs)

    globals()[name] = TensorFlowKerasState
    return TensorFlowKerasState
