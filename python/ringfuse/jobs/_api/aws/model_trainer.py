"""Turns the request of SDK 3's `ModelTrainer` into one for script mode.

Its own drivers suit a container: they would install packages into the user's Python, and start an
ssh server.
"""

from __future__ import annotations

import json
from typing import Any

from ...._job_store.errors import BadRequest
from ...._storage.store import Store, join

_DRIVERS, _CODE = "sm_drivers", "code"


def _uri_of(channel: dict[str, Any]) -> str:
    return str(channel["DataSource"]["S3DataSource"]["S3Uri"])


def _distribution(config: dict[str, Any]) -> dict[str, Any]:
    """The SDK stores the fields of its `MPI` or `Torchrun`, but not which of them it was."""
    count = config.get("process_count_per_node")
    options = {"enabled": True, **({"processes_per_host": count} if count else {})}
    if "mpi_additional_options" in config:
        words = config["mpi_additional_options"] or ()
        return {"mpi": {**options, "custom_mpi_options": " ".join(words)}}
    if "smp" in config and not config["smp"]:
        return {"torch_distributed": options}
    if config:
        raise BadRequest("a ModelTrainer's distributed must be MPI, or Torchrun without smp")
    return {}


def as_script_mode(request: dict[str, Any]) -> dict[str, Any]:
    """Any other request stays as it is."""
    channels = {each.get("ChannelName"): each for each in request.get("InputDataConfig") or ()}
    if _DRIVERS not in channels:
        return request
    source, distributed = (
        json.loads(Store().read_at_once(join(_uri_of(channels[_DRIVERS]), f"{name}.json")))
        for name in ("sourcecode", "distributed")
    )
    is_command = bool(source.get("command"))
    if source.get("requirements") not in ((None,) if is_command else (None, "requirements.txt")):
        raise BadRequest(
            "a ModelTrainer's requirements are installed only for an entry_script, and only from "
            "requirements.txt at the top of source_dir"
        )
    if is_command:  # Its driver only sets variables, and runs it.
        return request
    if _CODE not in channels:
        raise BadRequest("a ModelTrainer's entry_script needs a source_dir")
    code = {
        "sagemaker_program": source["entry_script"],
        "sagemaker_submit_directory": _uri_of(channels[_CODE]),
    }
    algorithm = request["AlgorithmSpecification"]
    return {
        **request,
        "AlgorithmSpecification": {k: v for k, v in algorithm.items() if "Container" not in k},
        "HyperParameters": {**request.get("HyperParameters", {}), **code},
        "InputDataConfig": [each for name, each in channels.items() if name != _DRIVERS],
        "distribution": _distribution(distributed),
    }
