"""Decides, from a hook's collections, which tensors a step saves and in which form."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._base.spelling import misspelling_of
from .._rules.modes import modes
from ._settings import (
    SCALAR_COLLECTIONS,
    Collection,
    CollectionKeys,
    ReductionConfig,
    SaveConfig,
    reduction_names,
    schedule,
)

BUILT_IN = [value for key, value in vars(CollectionKeys).items() if key.isupper()]
_ONLY_IN_TRAINING = ("gradients", "optimizer_variables")


class Label(NamedTuple):
    """A tensor's name, and what its source knows about it."""

    name: str
    homes: tuple[str, ...] = ()  # The collections that it is in, whatever their patterns.
    role: str = ""  # Such as "relu_output". Patterns match it as well as the name.


class Form(NamedTuple):
    raw: bool = True
    reductions: tuple[str, ...] = ()
    histogram: bool = False


class Selection:
    def __init__(self) -> None:
        self.save_config = SaveConfig()
        self.reduction_config: ReductionConfig | None = None
        self._included: set[str] = set()
        self._named: set[str] = set()
        self._homes: dict[Label, frozenset[str]] = {}
        self._forms: dict[frozenset[str], Form] = {}
        self._schedules: dict[modes, list[tuple[str, Callable[[int], bool]]]] = {}
        self.collections = {name: Collection(name, self._forget) for name in BUILT_IN}

    def collection(self, name: str) -> Collection:
        if name not in self.collections:
            self.collections[name] = Collection(name, self._forget)
        return self.collections[name]

    def include(self, names: Iterable[str]) -> None:
        for name in set(names) - self._included:
            self._included.add(self.collection(name).name)
            self._forget()

    def include_named(self, names: list[str]) -> None:
        """As the user has named them. One of their own may get its tensors later."""
        for name in names:
            is_empty = name not in BUILT_IN and not self.collection(name).include_regex
            if is_empty and (meant := misspelling_of(name, BUILT_IN)):
                raise ValueError(
                    f"there is no collection {name!r}; the nearest is {meant}. A collection of "
                    "your own with such a name needs a pattern: include_regex in a config, or "
                    "get_collection(name).include(pattern) in place of include_collections"
                )
        self.include(names)
        self._named.update(names)

    def left_empty(self) -> list[str]:
        """The collections of the user's own naming that have neither a pattern nor a tensor."""
        own = map(self.collection, sorted(self._named.difference(BUILT_IN)))
        return [each.name for each in own if not each.include_regex and not each.tensor_names]

    def included(self) -> list[Collection]:
        """A pattern of the user's turns a collection on, as naming it does."""
        return [c for c in self.collections.values() if c.name in self._included or c.include_regex]

    def due(self, mode: modes, step: int) -> frozenset[str]:
        if mode not in self._schedules:
            self._schedules[mode] = [
                (each.name, schedule(mode, each.save_config, self.save_config))
                for each in self.included()
                if each.name not in _ONLY_IN_TRAINING or mode in (modes.TRAIN, modes.GLOBAL)
            ]
        return frozenset([name for name, is_due in self._schedules[mode] if is_due(step)])

    def homes_of(self, label: Label) -> frozenset[str]:
        """The included collections that have this tensor."""
        if (homes := self._homes.get(label)) is None:
            texts = [text for text in (label.name, label.role) if text]
            homes = self._homes[label] = frozenset(
                each.name
                for each in self.included()
                if each.name in ("all", *label.homes)
                or any(re.search(p, text) for p in each.include_regex for text in texts)
            )
        return homes

    def form(self, names: frozenset[str]) -> Form:
        """All that any of these collections asks for."""
        if (form := self._forms.get(names)) is None:
            raw, histogram, reductions = False, False, set()
            for each in map(self.collection, names):
                config = each.reduction_config or self.reduction_config
                if config is None or each.name in SCALAR_COLLECTIONS:
                    raw = True
                else:
                    reductions.update(own := reduction_names(config))
                    raw |= config.save_raw_tensor or not (own or config.save_shape)
                histogram |= each.save_histogram and each.name not in SCALAR_COLLECTIONS
            form = self._forms[names] = Form(raw, tuple(sorted(reductions)), histogram)
        return form

    def _forget(self) -> None:
        self._homes, self._forms, self._schedules = {}, {}, {}
