"""Tells a script's hyperparameters from the reserved ones, which are settings of the job."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .fields import Fields, Flag, Items, Kind, Number, Place, Text, Uri

PREFIX = "sagemaker_"
ALSO_RESERVED = ("default_user_module_name", "_tuning_objective_metric")
_COUNT = Number(1, 1 << 16)
_WORDS = Text(2500)

# The reserved keys that have an effect, without their prefix.
SETTINGS: dict[str, Kind] = {
    "program": Text(2500, ".+", "a file's name"),
    "submit_directory": Uri(),
    "dependencies": Items(Uri(), 100),
    "container_log_level": Number(0, 100),
    "json_arguments": Flag(),
    "region": _WORDS,
    "s3_output": Uri(),
    "distribution_instance_groups": Items(_WORDS, 5),
    "mpi_enabled": Flag(),
    "mpi_num_of_processes_per_host": _COUNT,
    "mpi_num_processes": _COUNT,
    "mpi_custom_mpi_options": _WORDS,
    "distributed_dataparallel_enabled": Flag(),
    "distributed_dataparallel_custom_mpi_options": _WORDS,
    "pytorch_ddp_enabled": Flag(),
    "torch_distributed_enabled": Flag(),
    "parameter_server_enabled": Flag(),
    "multi_worker_mirrored_strategy_enabled": Flag(),
    "mirrored_enabled": Flag(),
    "mirrored_devices": Number(1, 64),
    "custom_strategy": Text(256, r"[\w.]+:\w+", "module:function"),
}

_PER_HOST = {"processes_per_host": "mpi_num_of_processes_per_host"}
# Which setting each key of a `distribution` stands for.
_DISTRIBUTION: dict[str, Any] = {
    "mpi": {"enabled": "mpi_enabled", "custom_mpi_options": "mpi_custom_mpi_options", **_PER_HOST},
    "smdistributed": {
        "dataparallel": {
            "enabled": "distributed_dataparallel_enabled",
            "custom_mpi_options": "distributed_dataparallel_custom_mpi_options",
            **_PER_HOST,
        }
    },
    "pytorchddp": {"enabled": "pytorch_ddp_enabled", **_PER_HOST},
    "torch_distributed": {"enabled": "torch_distributed_enabled", **_PER_HOST},
    "parameter_server": {"enabled": "parameter_server_enabled"},
    "multi_worker_mirrored_strategy": {"enabled": "multi_worker_mirrored_strategy_enabled"},
    "mirrored": {"enabled": "mirrored_enabled", "devices": "mirrored_devices"},
    "custom": "custom_strategy",
    "instance_groups": "distribution_instance_groups",
}


def decode(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def is_reserved(key: str) -> bool:
    return key.startswith(PREFIX) or key in ALSO_RESERVED


def for_script(hyperparameters: Mapping[str, str]) -> dict[str, Any]:
    return {key: decode(text) for key, text in hyperparameters.items() if not is_reserved(key)}


def settings_in(hyperparameters: Mapping[str, str], folder: Path) -> dict[str, Any]:
    """All reserved keys, without their prefix."""
    settings = {}
    for key, text in hyperparameters.items():
        name, value = key.removeprefix(PREFIX), decode(text)
        if is_reserved(key) and value is not None:
            place = Place(folder, f"HyperParameters.{key}")
            settings[name] = SETTINGS[name].check(value, place) if name in SETTINGS else value
    return settings


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    def word(value: Any) -> str:
        if isinstance(value, dict):
            return ",".join(f"{key}={value[key]}" for key in sorted(value))
        return "" if value is None else str(value)

    flags = {key: ("-" if len(key) == 1 else "--") + key for key in sorted(values)}
    return [each for key, flag in flags.items() for each in (flag, word(values[key]))]


def from_distribution(distribution: Any) -> dict[str, str]:
    """The hyperparameters that say the same as the SDK's `distribution`."""

    def kind_of(meaning: Any) -> Kind:
        if isinstance(meaning, str):
            return SETTINGS[meaning]
        return Fields(
            {key + "*" * (key == "enabled"): kind_of(inner) for key, inner in meaning.items()}
        )

    def flatten(meaning: Any, value: Any) -> dict[str, str]:
        if isinstance(meaning, str):
            return {PREFIX + meaning: json.dumps(value)}
        if value.get("enabled") is False:
            value = {"enabled": False}
        return {k: v for key in value for k, v in flatten(meaning[key], value[key]).items()}

    given = {"custom": distribution} if isinstance(distribution, str) else distribution
    checked = kind_of(_DISTRIBUTION).check(given, Place(Path(), "distribution"))
    return flatten(_DISTRIBUTION, checked)
