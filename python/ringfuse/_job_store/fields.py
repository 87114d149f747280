"""Kinds of field in a request. Each checks a value, and returns it in the form that is recorded."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NoReturn, Protocol

from .._base.spelling import nearest
from .._storage.store import checked_uri
from .errors import BadRequest


@dataclass(frozen=True)
class Place:
    """Where in a request a value stands."""

    folder: Path  # What its relative paths start from.
    name: str = ""
    ignored: list[str] = field(default_factory=list)  # Shared by all the places of one request.

    def within(self, key: object) -> Place:
        step = f"[{key}]" if isinstance(key, int) else f".{key}"[:80]
        return Place(self.folder, (self.name + step).lstrip("."), self.ignored)

    def refuse(self, why: str) -> NoReturn:
        raise BadRequest(f"{self.name or 'the request'} {why}")

    def demand(self, what: str, value: object, more: str = "") -> NoReturn:
        self.refuse(f"must be {what}, not {reprlib.repr(value)}{more}")


class Kind(Protocol):
    def check(self, value: Any, place: Place) -> Any: ...


class TypedFloat(float):
    """Remembers its digits, since the version 3.10 is not 3.1."""

    def __init__(self, text: str) -> None:
        is_json = re.fullmatch(r"-?\d+(\.\d+)?([eE].*)?", text)  # Unlike YAML's .5 and 5.
        self.text = text if is_json else repr(self)


@dataclass(frozen=True)
class Text:
    """Other values become their JSON, since YAML gives `epochs: 3` as a number."""

    longest: int
    pattern: str = ".*"
    described: str = ""

    def check(self, value: Any, place: Place) -> str:
        if isinstance(value, PurePath):
            value = str(value)
        if isinstance(value, TypedFloat):
            value = value.text
        if not isinstance(value, str):
            try:  # Only so far, as YAML's aliases can make a short file a huge value.
                pieces = json.JSONEncoder(default=str).iterencode(value)
                value = "".join(itertools.islice(pieces, self.longest + 1))
            except (TypeError, ValueError):
                place.demand("text", value)
        if len(value) > self.longest:
            place.refuse(f"is longer than {self.longest} characters")
        if re.search("[\0\ud800-\udfff]", value):
            place.refuse("has a NUL or half a surrogate pair, which no process can be given")
        if not re.fullmatch(self.pattern, value, re.DOTALL | re.ASCII):
            place.demand(self.described, value)
        return str(value)


class Uri:
    def check(self, value: Any, place: Place) -> str:
        if not isinstance(value, (str, PurePath)) or not value:
            place.demand("a local path or an s3:// URI", value)
        text = Text(1024).check(value, place)
        try:
            return checked_uri(text, place.folder)
        except ValueError as error:
            place.demand(str(error), value)


class Regex(Text):
    def check(self, value: Any, place: Place) -> str:
        text = super().check(value, place)
        try:
            groups = re.compile(text).groups
        except re.error as error:
            place.refuse(f"is no regular expression: {error}")
        if not groups:
            place.refuse("needs a group, in parentheses, for the metric's value")
        return text


@dataclass(frozen=True)
class Number:
    least: int
    most: int

    def check(self, value: Any, place: Place) -> int:
        text = Text(100).check(value, place)
        if re.fullmatch("-?[0-9]+", text) and self.least <= int(text) <= self.most:
            return int(text)
        place.demand(f"a whole number from {self.least} to {self.most}", value)


class Choice:
    def __init__(self, *values: object) -> None:
        self.values = {str(value): value for value in values}

    def check(self, value: Any, place: Place) -> Any:
        text = Text(100).check(value, place)
        if text not in self.values:
            place.demand(f"one of {', '.join(self.values)}", value, nearest(text, self.values))
        return self.values[text]


class Flag:
    def check(self, value: Any, place: Place) -> bool:
        with contextlib.suppress(KeyError):
            return {"true": True, "false": False}[Text(100).check(value, place).lower()]
        place.demand("true or false", value)


@dataclass(frozen=True)
class Items:
    kind: Kind
    most: int
    unique: str = ""  # A member in which no two items may agree.

    def check(self, value: Any, place: Place) -> list[Any]:
        if not isinstance(value, (list, tuple)):
            place.demand("a list", value)
        if len(value) > self.most:
            place.refuse(f"has more than {self.most} items")
        items = [self.kind.check(item, place.within(index)) for index, item in enumerate(value)]
        names = [item[self.unique] for item in items] if self.unique else []
        for name in names:
            if names.count(name) > 1:
                place.refuse(f"has the {self.unique} {name} twice")
        return items


@dataclass(frozen=True)
class Map:
    keys: Text
    values: Text
    most: int
    null: str = "null"  # What a null stands for.

    def check(self, value: Any, place: Place) -> dict[str, str]:
        if not isinstance(value, Mapping):
            place.demand("a map", value)
        if len(value) > self.most:
            place.refuse(f"has more than {self.most} entries")
        of_keys = Place(place.folder, f"each key of {place.name}")
        return {
            self.keys.check(key, of_keys): self.values.check(
                self.null if item is None else item, place.within(str(key))
            )
            for key, item in value.items()
        }


class ForAws:
    """Means something only on AWS. It is echoed, and has no effect."""

    def check(self, value: Any, place: Place) -> Any:
        place.ignored.append(place.name.rpartition(".")[2])
        return json.loads(Text(1 << 15).check([value], place))[0]


class Fields:
    """A name that ends in `*` is required. A null stands for an absent member."""

    def __init__(self, members: Mapping[str, Kind]) -> None:
        self.members = {name.rstrip("*"): kind for name, kind in members.items()}
        self.required = [name[:-1] for name in members if name.endswith("*")]

    def check(self, value: Any, place: Place) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            place.demand("an object with fields", value)
        for name in value:
            if name not in self.members:
                place.within(str(name)).refuse(f"is not a field{self._advice(name)}")
        for name in self.required:
            if value.get(name) is None:
                place.within(name).refuse("is required")
        return {
            name: self.members[name].check(item, place.within(name))
            for name, item in value.items()
            if item is not None
        }

    def _advice(self, name: object) -> str:
        for parent, kind in self.members.items():
            if isinstance(kind, Fields) and name in kind.members:
                return f" here; the nearest is {parent}.{name}"
        return nearest(name, self.members)
