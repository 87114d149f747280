"""Reads and checks a CreateTrainingJob request, before anything starts."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._job_store import hyperparameters
from ..._job_store.errors import BadRequest
from ..._job_store.fields import Place, Text
from ..._job_store.request import Request
from ..._job_store.schema import CREATE
from .._strategies import check_strategy

_DAY_SECONDS = 24 * 3600
_LARGEST_FILE = 1 << 20


def read_request(path: Path) -> Any:
    from .formats import load_json, load_yaml  # Here, so that only the command line imports YAML.

    with path.open("rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise BadRequest(f"{path} is larger than 1 MiB, so it is no request")
    # JSON is not quite YAML, which forbids tabs.
    form, load = ("JSON", load_json) if path.suffix.lower() == ".json" else ("YAML", load_yaml)
    try:
        return load(data)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"{path} is not valid {form}: {error}") from None


def check_request(given: Any, folder: Path, ignored: Sequence[str]) -> tuple[Request, list[str]]:
    """Also returns what the user should be told. Relative paths start from `folder`."""
    place = Place(folder, ignored=list(ignored))
    distribution = None
    if isinstance(given, Mapping):
        given = dict(given)
        distribution = given.pop("distribution", None)
    body = CREATE.check(given, place)
    values = body.setdefault("HyperParameters", {})
    values.update(hyperparameters.from_distribution(distribution or {}))
    for name in ("program", "submit_directory"):
        if text := body.get("Environment", {}).get(f"SAGEMAKER_{name.upper()}"):
            values[hyperparameters.PREFIX + name] = text
    for key, value in hyperparameters.for_script(values).items():
        words = " ".join(hyperparameters.as_arguments({key: value}))
        Text(1 << 16).check(words, Place(folder, f"HyperParameters.{key}"))
    body.setdefault("StoppingCondition", {}).setdefault("MaxRuntimeInSeconds", _DAY_SECONDS)
    request = Request(body, folder)
    request.check()
    check_strategy(request.settings, len(request.distribution_hosts))
    return request, _notes(request, place.ignored)


def _notes(request: Request, ignored: list[str]) -> list[str]:
    notes = []
    if ignored:
        names = ", ".join(dict.fromkeys(ignored))
        notes.append(f"Ignored, since they only mean something on AWS: {names}")
    for name in request.settings.keys() - hyperparameters.SETTINGS.keys():
        # Libraries send reserved keys of their own, so only a near miss is suspect.
        for meant in difflib.get_close_matches(name.lower(), hyperparameters.SETTINGS, 1, 0.85):
            notes.append(f"sagemaker_{name} has no effect; the nearest is sagemaker_{meant}")
    return notes
