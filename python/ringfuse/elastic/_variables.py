"""The state of TensorFlow and of Keras, whose variables are read and assigned alike."""

from __future__ import annotations

from typing import Any

from .._core import MismatchError
from .._objects import allgather_object
from ._state import ObjectState


class VariableState(ObjectState):
    """A subclass says which variables there are at the moment, and how to copy and send them."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.save()

    def _list(self) -> list[Any]:
        raise NotImplementedError

    def _read(self, variables: list[Any]) -> list[Any]:
        raise NotImplementedError

    def _write(self, variables: list[Any], values: list[Any]) -> None:
        for variable, value in zip(variables, values):
            variable.assign(value)

    def _broadcast(self, variables: list[Any]) -> None:
        raise NotImplementedError

    def save(self) -> None:
        variables = self._list()
        self._saved_variables = variables, self._read(variables)
        super().save()

    def restore(self) -> None:
        self._write(*self._saved_variables)
        super().restore()

    def sync(self) -> None:
        variables = self._list()
        counts = allgather_object(len(variables), "elastic.variables")
        if len(set(counts)) > 1:
            raise MismatchError(
                f"the ranks' states have {counts} variables: build the model and its optimizers "
                "before you make the state, so that a new rank has them all"
            )
        self._broadcast(variables)
        super().sync()
