"""A hook's settings, from its arguments or from a `DebugHookConfig`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._base.documents import read_json
from .._base.environment import DEBUG_VARIABLE
from .._base.spelling import nearest
from .._base.values import as_list, flag, whole_number
from .._rules.modes import modes
from .._storage.runs import location
from .._storage.store import join
from ._selection import BUILT_IN, Selection
from ._settings import (
    NORMS,
    SCHEDULE_KEYS,
    Collection,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
    checked_reduction,
)

DEFAULT_FOLDER = "/opt/ml/output/tensors"
_CONFIGS = "/opt/ml/input/config"
_SCHEDULE = [
    f"{m}{key}" for m in ("", "train.", "eval.", "predict.", "global.") for key in SCHEDULE_KEYS
]
_IN_BOTH = (*_SCHEDULE, "reductions", "include_regex", "save_raw_tensor", "save_shape")
_INTERVALS = ("non_finite_interval", "divergence_interval")
_OF_HOOK = (*_IN_BOTH, "save_all", "include_workers", "export_tensorboard", "tensorboard_dir")
_FIELDS = ("LocalPath", "S3OutputPath", "HookParameters", "CollectionConfigurations")


@dataclass
class Config:
    out_dir: str
    tensorboard_dir: str | None = None
    include_workers: str = "one"
    dry_run: bool = False
    non_finite_interval: int = 1
    divergence_interval: int = 100
    selection: Selection = field(default_factory=Selection)

    def __post_init__(self) -> None:
        self.out_dir = location("out_dir", self.out_dir)
        if self.include_workers not in ("one", "all"):
            raise ValueError(
                f'include_workers must be "one" or "all", not {self.include_workers!r}'
            )
        self.selection.include(("losses", "metrics", "sm_metrics"))

    def export_to_tensorboard(self, wanted: bool, folder: Any) -> None:
        if folder or wanted:
            default = join(self.out_dir, "tensorboard")
            self.tensorboard_dir = location("tensorboard_dir", folder or default)


def is_enabled() -> bool:
    return os.environ.get("USE_SMDEBUG", "").strip().lower() not in ("0", "false", "no", "off")


def from_runner() -> Any:
    """The config of `ringfuse run --debug` or of the job, or None."""
    return json.loads(os.environ.get(DEBUG_VARIABLE) or "null")


def find_config(path: str | os.PathLike[str] | None) -> Any:
    if path := path or os.environ.get("SMDEBUG_CONFIG_FILE_PATH"):
        return read_json(path)
    return from_runner() or read_json(f"{_CONFIGS}/debughookconfig.json")


def _checked(where: str, given: Any, keys: Iterable[str]) -> Mapping[str, Any]:
    if not isinstance(given := {} if given is None else given, Mapping):
        raise ValueError(f"{where} must be an object, not {given!r}")
    for key in given:
        if key not in keys:
            raise ValueError(f"{where} has no key {key!r}{nearest(key, keys)}")
    return given


def _save_config(values: Mapping[str, Any]) -> SaveConfig:
    def keys(prefix: str) -> dict[str, Any]:
        return {key: values.get(prefix + key) for key in SCHEDULE_KEYS}

    by_mode = {mode: SaveConfigMode(**keys(f"{mode.name.lower()}.")) for mode in modes}
    return SaveConfig(by_mode, **keys(""))


def _reduction_config(values: Mapping[str, Any]) -> ReductionConfig | None:
    arguments: dict[str, Any] = {
        key: flag(key, values[key]) for key in ("save_raw_tensor", "save_shape") if key in values
    }
    for word in map(str.lower, as_list(values.get("reductions"))):
        name = checked_reduction(word.removeprefix("abs_").removesuffix("_norm"))
        key = "abs_" * word.startswith("abs_") + ("norms" if name in NORMS else "reductions")
        arguments.setdefault(key, []).append(name)
    return ReductionConfig(**arguments) if arguments else None


def _configure(collection: Collection, given: Any) -> None:
    where = f"the CollectionParameters of {collection.name}"
    values = _checked(where, given, (*_IN_BOTH, "save_histogram"))
    collection.save_config = _save_config(values)
    collection.reduction_config = _reduction_config(values)
    collection.save_histogram = flag("save_histogram", values.get("save_histogram", True))
    collection.include(as_list(values.get("include_regex")))


def _collection_name(fields: Mapping[str, Any]) -> str:
    if not isinstance(name := fields.get("CollectionName"), str) or not (name := name.strip()):
        raise ValueError("each of the CollectionConfigurations needs a CollectionName")
    return name.lower() if name.lower() in BUILT_IN else name


def _jobs_tensorboard() -> str | None:
    default = f"{_CONFIGS}/tensorboardoutputconfig.json"
    path = os.environ.get("TENSORBOARD_CONFIG_FILE_PATH", default)
    return read_json(path).get("LocalPath") if os.path.exists(path) else None


def parse(given: Any) -> Config:
    """Raises a `ValueError` that names what is wrong."""
    body = _checked("the debugger's config", given, _FIELDS)
    values = _checked("HookParameters", body.get("HookParameters"), (*_OF_HOOK, *_INTERVALS))
    workers = str(values.get("include_workers", "one")).strip().lower()
    config = Config(body.get("LocalPath") or DEFAULT_FOLDER, include_workers=workers)
    for key in values.keys() & _INTERVALS:
        setattr(config, key, whole_number(key, values[key], 0))
    if "TRAINING_JOB_NAME" in os.environ:
        config.export_to_tensorboard(False, _jobs_tensorboard())
    else:
        wanted = flag("export_tensorboard", values.get("export_tensorboard", False))
        config.export_to_tensorboard(wanted, values.get("tensorboard_dir"))
    selection = config.selection
    try:
        selection.save_config = _save_config(values)
        selection.reduction_config = _reduction_config(values)
        selection.collection("default").include(as_list(values.get("include_regex")))
        selection.include(["all"] * flag("save_all", values.get("save_all", False)))
        listed = set()
        for each in body.get("CollectionConfigurations") or ():
            fields = _checked("a collection", each, ("CollectionName", "CollectionParameters"))
            if (name := _collection_name(fields)) in listed:
                raise ValueError(f"the collection {name} is given twice")
            listed.add(name)
            _configure(selection.collection(name), fields.get("CollectionParameters"))
            selection.include_named([name])
    except TypeError as error:
        raise ValueError(
            f"a value in the debugger's config is of the wrong type: {error}"
        ) from None
    return config


def for_runner(given: Any, out_dir: str, needed: Mapping[str, Mapping[str, str]] = {}) -> str:
    """The value of `DEBUG_VARIABLE`. It adds the usual collections and `needed`, unless listed."""
    parse(given)
    collections = list((given or {}).get("CollectionConfigurations") or ())
    listed = set(map(_collection_name, collections))
    for name, parameters in {"weights": {}, "biases": {}, "gradients": {}, **needed}.items():
        if name not in listed:
            collections.append({"CollectionName": name, "CollectionParameters": parameters})
    return json.dumps(
        {
            **(given or {}),
            "LocalPath": location("LocalPath", out_dir),
            "CollectionConfigurations": collections,
        }
    )
