"""The state of TensorFlow and of Keras, whose variables are read and assigned alike."""

from __future__ import annotations

from typing import Any

from .._comm.objects import allgather_object
from .._core import MismatchError
from ._snapshot import parts_of
from ._state import ObjectState


class VariableState(ObjectState):
    """A subclass says which variables there are at the moment, and how to copy and send them."""

    def __init__(self, **kwargs: Any) -> None:
        # A traced function has captured a variable itself, so that is assigned to, not replaced.
        self._holders = [
            part
            for part in parts_of(kwargs)
            if hasattr(part, "assign_add") or hasattr(type(part), "variables")
        ]
        super().__init__(**kwargs)
        self.save()

    def _list(self) -> list[Any]:
        """It includes `_given_variables`."""
        raise NotImplementedError

    def _read(self, variables: list[Any]) -> list[Any]:
        raise NotImplementedError

    def _write(self, variables: list[Any], values: list[Any]) -> None:
        for variable, value in zip(variables, values):
            variable.assign(value)

    def _broadcast(self, variables: list[Any]) -> None:
        raise NotImplementedError

    def _given_variables(self) -> list[Any]:
        """The keywords' variables, and those of their layers, optimizers and metrics."""
        found = (getattr(holder, "variables", [holder]) for holder in self._holders)
        return [each for listed in found for each in (listed() if callable(listed) else listed)]

    def _live_objects(self) -> list[Any]:
        return [*self._holders, *self._list()]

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
