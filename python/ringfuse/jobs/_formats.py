"""Reads JSON and YAML so that a value stays what its writer typed, and no key is lost."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

from ._fields import TypedFloat

# PyYAML follows YAML 1.1, in which 010 is 8, 12:30 is 750, no is false, and 1e-3 is text.
_PLAIN_SCALARS = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(0|[1-9][0-9]*)",
    "float": r"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": "<<",
}


def _refuse_repeats(keys: Iterable[str]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"the key {key} is given twice")
        seen.add(key)


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _refuse_repeats(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node


_Loader.yaml_implicit_resolvers = {
    None: [
        (f"tag:yaml.org,2002:{kind}", re.compile(f"({pattern})$"))
        for kind, pattern in _PLAIN_SCALARS.items()
    ]
}
_Loader.add_constructor("tag:yaml.org,2002:float", lambda _, node: TypedFloat(str(node.value)))


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_repeats(key for key, _ in pairs)
    return dict(pairs)


def load_json(data: bytes) -> Any:
    return json.loads(data, parse_float=TypedFloat, object_pairs_hook=_object_of)


def load_yaml(data: bytes) -> Any:
    try:
        return yaml.load(data, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(error) from None
