"""Reads JSON and YAML so that a value stays what its writer typed, and no key is lost."""

from __future__ import annotations

import re
from typing import Any

import yaml

from ..._base import documents
from ..._job_store.fields import TypedFloat

# PyYAML follows YAML 1.1, in which 010 is 8, 12:30 is 750, no is false, and 1e-3 is text.
_PLAIN_SCALARS = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(0|[1-9][0-9]*)",
    "float": r"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": "<<",
}


class _Loader(documents.UniqueKeys, yaml.SafeLoader):
    pass


_Loader.yaml_implicit_resolvers = {
    None: [
        (f"tag:yaml.org,2002:{kind}", re.compile(f"({pattern})$"))
        for kind, pattern in _PLAIN_SCALARS.items()
    ]
}
_Loader.add_constructor("tag:yaml.org,2002:float", lambda _, node: TypedFloat(str(node.value)))


def load_json(data: bytes) -> Any:
    return documents.load_json(data, parse_float=TypedFloat)


def load_yaml(data: bytes) -> Any:
    try:
        return yaml.load(data, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(error) from None
