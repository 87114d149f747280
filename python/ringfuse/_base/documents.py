"""Reads the JSON and YAML that users write, so that no setting is lost to a later one."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any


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
