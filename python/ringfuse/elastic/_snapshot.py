"""Copies of a state's values, which keep referring to the live model and optimizer."""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle

_CODE = type, types.FunctionType, types.ModuleType


def parts_of(value: Any) -> list[Any]:
    """The value, or what is in it, if it is made of lists, tuples and dicts."""
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return [part for item in items for part in parts_of(item)]
    return [value]


class Snapshot:
    """Pickled, since `copy.deepcopy` refuses a tensor that autograd made, such as a loss.

    What is `live` is referred to, not copied. So are classes and functions, unless the snapshot is
    for another process.
    """

    def __init__(self, values: dict[str, Any], live: Sequence[Any], travels: bool = False) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, live, () if travels else _CODE)
        pickler.dump(values)
        self.data, self._referred = file.getvalue(), pickler.referred

    def values(self) -> dict[str, Any]:
        """A new copy at each call."""
        return load(self.data, self._referred)


def load(data: bytes, live: Sequence[Any]) -> dict[str, Any]:
    values: dict[str, Any] = _Unpickler(data, live).load()
    return values


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, live: Sequence[Any], kinds: tuple[type, ...]) -> None:
        super().__init__(file)
        self.referred, self._kinds = list(live), kinds
        self._places = {id(each): place for place, each in enumerate(live)}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, self._kinds) and id(value) not in self._places:
            self._places[id(value)] = len(self.referred)
            self.referred.append(value)
        return self._places.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, referred: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._referred = referred

    def persistent_load(self, place: int) -> Any:
        return self._referred[place]
