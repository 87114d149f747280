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
_MASTER_PORT = "7777"


def _uri_of(channel: dict[str, Any]) -> str:
    return str(channel["DataSource"]["S3DataSource"]["S3Uri"])


def _strategy(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The SDK's driver for the fields of its `MPI` or `Torchrun`, and its distribution."""
    count = config.get("process_count_per_node")
    options = {"enabled": True, **({"processes_per_host": count} if count else {})}
    if "mpi_additional_options" in config:
        words = config["mpi_additional_options"] or ()
        return "mpi_driver.py", {"mpi": {**options, "custom_mpi_options": " ".join(words)}}
    if config.get("smp"):
        raise BadRequest("a ModelTrainer's Torchrun cannot have smp, which needs AWS's library")
    if "smp" in config:
        return "torchrun_driver.py", {"torch_distributed": options}
    return "basic_script_driver.py", {}


def as_script_mode(request: dict[str, Any]) -> dict[str, Any]:
    """Any other request stays as it is."""
    channels = {each["ChannelName"]: each for each in request.get("InputDataConfig") or ()}
    if _DRIVERS not in channels:
        return request

    def read(name: str) -> bytes:
        return Store().read_at_once(join(_uri_of(channels[_DRIVERS]), name))

    source = json.loads(read("sourcecode.json"))
    driver, distribution = _strategy(json.loads(read("distributed.json")))
    is_usual = f"/{driver}".encode() in read("sm_train.sh")  # The request names it nowhere else.
    if source.get("requirements") not in ((None, "requirements.txt") if is_usual else (None,)):
        raise BadRequest(
            "a ModelTrainer's requirements are installed only for an entry_script under the SDK's "
            "own drivers, and only from requirements.txt at the top of source_dir"
        )
    if not is_usual:  # A command, or a driver of the user's.
        return request
    if _CODE not in channels:
        raise BadRequest("a ModelTrainer's entry_script needs a source_dir")
    code = {
        "sagemaker_program": source["entry_script"],
        "sagemaker_submit_directory": _uri_of(channels[_CODE]),
        "sagemaker_json_arguments": "true",
    }
    algorithm = request["AlgorithmSpecification"]
    return {
        **request,
        "AlgorithmSpecification": {k: v for k, v in algorithm.items() if "Container" not in k},
        "HyperParameters": {**request.get("HyperParameters", {}), **code},
        "Environment": {"SM_MASTER_PORT": _MASTER_PORT, **(request.get("Environment") or {})},
        "InputDataConfig": [each for name, each in channels.items() if name != _DRIVERS],
        "distribution": distribution,
    }
