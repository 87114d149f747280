"""SDK 2 lists a collection twice if a rule needs it, and the user has configured it too."""

from __future__ import annotations

from typing import Any

from ...._job_store.errors import BadRequest


def with_collections_merged(request: dict[str, Any]) -> dict[str, Any]:
    """Their order is a set's, so neither can win. Of two intervals the shorter serves both."""
    hook = request.get("DebugHookConfig") or {}
    merged: dict[str, dict[str, str]] = {}
    for collection in hook.get("CollectionConfigurations") or ():
        known = merged.setdefault(name := collection.get("CollectionName"), {})
        for key, value in (collection.get("CollectionParameters") or {}).items():
            both = {value, known.get(key, value)}
            if len(both) == 1:
                known[key] = value
            elif key.endswith("save_interval") and all(map(str.isdecimal, both)):
                known[key] = min(both, key=int)
            else:
                raise BadRequest(f"the collection {name} has two values of {key}: {sorted(both)}")
    if len(merged) == len(hook.get("CollectionConfigurations") or ()):
        return request
    listed = [{"CollectionName": name, "CollectionParameters": its} for name, its in merged.items()]
    return {**request, "DebugHookConfig": {**hook, "CollectionConfigurations": listed}}
