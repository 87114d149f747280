"""Changes several files in a store together, while they keep their plain names.

The new files are first staged, under `PENDING`. Writing the manifest there commits them. They are
then moved into place, and `PENDING` is removed. After a crash, `recover` finishes the moves if
there is a manifest; otherwise the plain files are as they were.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from .store import PENDING, Store, in_parallel, join

FORMAT_VERSION = 1


def new_stage() -> str:
    return os.urandom(8).hex()


def stage_uri(uri: str, stage: str) -> str:
    return join(uri, PENDING, stage)


def commit(store: Store, uri: str, stage: str, removals: Collection[str]) -> None:
    """It may be called again after a failure."""
    manifest = {"version": FORMAT_VERSION, "stage": stage, "remove": sorted(removals)}
    store.write(_manifest_uri(uri), [json.dumps(manifest).encode()])
    _apply(store, uri, stage, sorted(removals))


def recover(store: Store, uri: str) -> None:
    if not store.exists(path := _manifest_uri(uri)):
        return
    try:
        manifest = json.loads(store.read_at_once(path))
        if manifest["version"] != FORMAT_VERSION:
            raise ValueError(f"it has format {manifest['version']}, which needs a later Ringfuse")
        stage, removals = manifest["stage"], manifest["remove"]
        if not all(map(is_plain_name, [stage, *removals])):
            raise ValueError("it names a file outside its folder")
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot read the manifest {path}: {error}") from None
    _apply(store, uri, stage, removals)


def discard_staged(store: Store, uri: str) -> None:
    store.remove_tree(join(uri, PENDING))


def is_plain_name(name: str) -> bool:
    return not {"", ".", ".."} & set(str(name).split("/"))


def in_the_way(old: Collection[str], new: Collection[str]) -> set[str]:
    """The `old` files that lie where a `new` one needs a folder, or the other way round."""
    folders = {str(parent) for name in new for parent in PurePosixPath(name).parents}
    return {
        name
        for name in old
        if name in folders or any(str(parent) in new for parent in PurePosixPath(name).parents)
    }


def _manifest_uri(uri: str) -> str:
    return join(uri, PENDING, "manifest.json")


def _apply(store: Store, uri: str, stage: str, removals: Sequence[str]) -> None:
    staged = store.find(source := stage_uri(uri, stage))
    first = in_the_way(removals, staged)
    for name in first:
        store.remove(uri, name)
    in_parallel(lambda name: store.move(join(source, name), join(uri, name)), staged)
    in_parallel(lambda name: store.remove(uri, name), set(removals) - first)
    discard_staged(store, uri)
