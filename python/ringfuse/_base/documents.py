"""JSON and YAML: users' files, in which no key may repeat, and Ringfuse's, which have a version."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

FORMAT_VERSION = 1  # Of every stored format.
_LARGEST_FILE = 1 << 20


def refuse_repeats(keys: Iterable[str]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"the key {key} is given twice")
        seen.add(key)


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    refuse_repeats(key for key, _ in pairs)
    return dict(pairs)


def load_json(data: str | bytes, **options: Any) -> Any:
    return json.loads(data, object_pairs_hook=_object_of, **options)


class UniqueKeys:
    """Goes before one of PyYAML's loaders."""

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)  # type: ignore[misc]
        refuse_repeats(key.value for key, _ in node.value if isinstance(key.value, str))
        return node


def read_json(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        if len(data := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
            raise ValueError(f"{path} is larger than 1 MiB, so it is no config")
    try:
        return load_json(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


class LaterFormat(ValueError):
    """Unlike damage, this is never passed over."""


def check_version(where: object, version: object) -> None:
    if version != FORMAT_VERSION:
        raise LaterFormat(f"{where} has format {version}, which needs a later Ringfuse")


def load_stored(where: object, data: bytes) -> dict[str, Any]:
    """What `dump_stored` has made."""
    try:
        content: dict[str, Any] = json.loads(data)
        version = content["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{where} is damaged, or is not Ringfuse's: {error!r}") from None
    check_version(where, version)
    return content


def dump_stored(content: Mapping[str, Any], indent: int | None = None) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, **content}, indent=indent).encode()
