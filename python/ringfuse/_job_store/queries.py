"""What anyone may ask of a job's record, and the request that it stop."""

from __future__ import annotations

import os
import time
import warnings
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .._base.spelling import nearest
from .._launch.grace import grace_seconds
from .._storage.store import Store, checked_uri
from .errors import BadRequest
from .records import ENDINGS, Record, find_record, job_names

_GRACE_SECONDS = 120
_SUMMARY = (
    *("TrainingJobName", "TrainingJobArn", "TrainingJobStatus", "SecondaryStatus"),
    *("CreationTime", "TrainingEndTime", "LastModifiedTime"),
)
_FIELDS = {
    "tensorboard": "TensorBoardOutputConfig",
    "debug": "DebugHookConfig",
    "profiler": "ProfilerConfig",
}


def describe(name: object) -> dict[str, Any]:
    record = find_record(name)
    request, status = record.request(), record.status()
    profiler = request.profiler_config or {"DisableProfiler": True}
    added = {
        "TrainingJobArn": request.arn,
        **status,
        "ProfilingStatus": "Disabled" if profiler.get("DisableProfiler") else "Enabled",
    }
    if "TrainingStartTime" in status:
        seconds = status.get("TrainingEndTime", time.time()) - status["TrainingStartTime"]
        added["TrainingTimeInSeconds"] = added["BillableTimeInSeconds"] = max(1, round(seconds))
    default = {"RuleEvaluationStatus": "Stopped" if "TrainingEndTime" in status else "InProgress"}
    for kind in ("Debug", "Profiler"):
        verdicts = added.pop(f"{kind}RuleVerdicts", {})
        for rule in request.body.get(f"{kind}RuleConfigurations", []):
            named = rule["RuleConfigurationName"]
            entry = {"RuleConfigurationName": named, "LastModifiedTime": status["CreationTime"]}
            entry |= verdicts.get(named, default)
            added.setdefault(f"{kind}RuleEvaluationStatuses", []).append(entry)
    echoed = {k: v for k, v in request.body.items() if k not in ("Tags", "SessionChainingConfig")}
    return {**echoed, **_with_dates(added)}


def _with_dates(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _with_dates(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_dates, value))
    is_time = key.endswith(("Time", "Timestamp"))
    return datetime.fromtimestamp(value, timezone.utc) if is_time else value


def summaries() -> list[dict[str, Any]]:
    """The newest first."""
    found = []
    for name in job_names():
        try:
            whole = describe(name)
        except (OSError, ValueError) as error:  # One record must not hide the others.
            warnings.warn(f"the job {name} is left out: {error}", stacklevel=2)
        else:
            found.append({key: whole[key] for key in _SUMMARY if key in whole})
    return sorted(found, key=lambda summary: summary["CreationTime"], reverse=True)


def running_record(name: object) -> Record:
    record = find_record(name)
    if (status := record.status()["TrainingJobStatus"]) in ENDINGS:
        raise BadRequest(f"the job {name} has ended already, as {status}")
    return record


def running_jobs(prefix: str) -> list[str]:
    running = (each for each in summaries() if each["TrainingJobStatus"] not in ENDINGS)
    return [name for each in running if (name := each["TrainingJobName"]).startswith(prefix)]


def stop(name: object, reason: str = "") -> None:
    if not (request := running_record(name).stop_request).exists():
        Store().write(str(request), [reason.encode(errors="replace")])


def stop_grace_seconds() -> float:
    try:
        return grace_seconds(_GRACE_SECONDS)
    except ValueError as error:
        raise BadRequest(str(error)) from None


def synced_uri(source: str, folder: str) -> str:
    """The URI that a URI stands for, or that a job of this name syncs that folder to."""
    if source not in (names := job_names()):
        if os.path.isfile(source):
            raise ValueError(f"{source} is a file, where a folder or a job's name belongs")
        if "/" not in source and not os.path.isdir(source):
            raise ValueError(
                f"there is no folder {source} in {Path.cwd()}, and no job of that name"
                + nearest(source, names)
            )
        try:
            return checked_uri(source, Path.cwd())
        except ValueError as error:
            raise ValueError(f"{source} is neither a job's name nor {error}") from None
    request = find_record(source).request()
    if folder not in (synced := request.synced_folders()):
        raise ValueError(f"the job {source} has no {_FIELDS[folder]}")
    if endpoint := request.environment.get("S3_ENDPOINT_URL"):
        os.environ["S3_ENDPOINT_URL"] = endpoint
    return synced[folder].uri
