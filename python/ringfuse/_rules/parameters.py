"""A built-in rule's annotated attributes are its parameters, which a job gives as text."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._base.spelling import nearest
from .._base.values import as_list, checked_patterns, flag, whole_number
from .modes import modes

Count = int
Axis = int
Words = tuple[str, ...]
Patterns = tuple[str, ...]


def _number(name: str, given: Any) -> float:
    try:
        if not math.isnan(value := float(given)):
            return value
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} must be a number, not {given!r}")


def _mode(name: str, given: Any) -> modes:
    if (text := str(given).upper().rpartition(".")[2]) not in modes.__members__:
        raise ValueError(f"{name} must be TRAIN, EVAL, PREDICT or GLOBAL, not {given!r}")
    return modes[text]


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "float": _number,
    "int": lambda name, given: whole_number(name, given, 0),
    "Count": lambda name, given: whole_number(name, given, 1),
    "Axis": lambda name, given: whole_number(name, given, -4),
    "bool": flag,
    "str": lambda _, given: str(given),
    "modes": _mode,
    "Words": lambda _, given: tuple(map(str, as_list(given))),
    "Patterns": lambda _, given: tuple(checked_patterns(as_list(given))),
}


def kinds_of(rule: type) -> dict[str, str]:
    return {
        name: kind.removesuffix(" | None")
        for each in reversed(rule.__mro__)
        for name, kind in vars(each).get("__annotations__", {}).items()
        if not name.startswith("_")
    }


def set_parameters(rule: object, values: Sequence[Any], named: Mapping[str, Any]) -> None:
    kinds = kinds_of(type(rule))
    if len(values) > len(kinds):
        raise TypeError(f"{type(rule).__name__} has only {len(kinds)} parameters")
    for name, given in {**dict(zip(kinds, values)), **named}.items():
        if name not in kinds:
            raise ValueError(f"{type(rule).__name__} has no parameter {name}{nearest(name, kinds)}")
        if given is not None and given not in ("", "None"):
            setattr(rule, name, _READERS[kinds[name]](name, given))
