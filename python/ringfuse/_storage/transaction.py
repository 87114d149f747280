"""Changes several files in a store together, while they keep their plain names.

The new files are first staged, in `PENDING/STAGE`. Writing the manifest, `PENDING/STAGE.json`,
commits them. They are then moved into place, and the manifest is removed. After a crash, `recover`
finishes the moves if there is a manifest; otherwise the plain files are as they were. Each stage is
its writer's own, so several jobs may share a folder.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from .._base.documents import dump_stored, load_stored
from .store import PENDING, Store, in_parallel, join

_STAGE = re.compile(r"((\d+)-[0-9a-f]+)(\.json$|/)")
_SECONDS_TO_ABANDON = 24 * 3600  # A younger stage may be a running job's.


def new_stage() -> str:
    return f"{int(time.time())}-{os.urandom(8).hex()}"


def stage_uri(uri: str, stage: str) -> str:
    return join(uri, PENDING, stage)


def commit(store: Store, uri: str, stage: str, removals: Collection[str]) -> None:
    """It may be called again after a failure."""
    store.write(f"{stage_uri(uri, stage)}.json", [dump_stored({"remove": sorted(removals)})])
    _apply(store, uri, stage, sorted(removals))


def recover(store: Store, uri: str) -> None:
    found = list(filter(None, map(_STAGE.match, store.find(join(uri, PENDING)))))
    for stage in sorted(match[1] for match in found if match[3] == ".json"):
        with contextlib.suppress(FileNotFoundError):  # Its own job has finished it meanwhile.
            _apply(store, uri, stage, _removals_in(store, f"{stage_uri(uri, stage)}.json"))
    for stage in {match[1] for match in found if time.time() - int(match[2]) > _SECONDS_TO_ABANDON}:
        discard(store, uri, stage)


def discard(store: Store, uri: str, stage: str) -> None:
    store.remove_tree(stage_uri(uri, stage))
    store.remove(uri, join(PENDING, f"{stage}.json"))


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


def _removals_in(store: Store, path: str) -> list[str]:
    names = load_stored(path, store.read_at_once(path)).get("remove")
    if not isinstance(names, list) or not all(map(is_plain_name, names)):
        raise ValueError(f"the manifest {path} is damaged, or names a file outside its folder")
    return names


def _apply(store: Store, uri: str, stage: str, removals: Sequence[str]) -> None:
    def move(name: str) -> None:
        try:
            store.move(join(source, name), join(uri, name))
        except FileNotFoundError:
            if store.exists(join(source, name)):  # Otherwise a job that starts has moved it.
                raise

    staged = store.find(source := stage_uri(uri, stage))
    first = in_the_way(removals, staged)
    for name in first:
        store.remove(uri, name)
    in_parallel(move, staged)
    in_parallel(lambda name: store.remove(uri, name), set(removals) - first)
    discard(store, uri, stage)
