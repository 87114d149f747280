"""A boto3 SageMaker client whose calls are answered here, before botocore would send them."""

from __future__ import annotations

import os
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..._base.optional import require
from ..._job_store import queries
from ..._job_store.errors import BadRequest
from ..._job_store.records import find_record
from . import service

NOWHERE = "http://127.0.0.1:0"
ANSWERED = {
    "CreateTrainingJob",
    "DescribeTrainingJob",
    "ListTags",
    "ListTrainingJobs",
    "StopTrainingJob",
    "UpdateTrainingJob",
}
_SORT_KEYS = {
    "Name": "TrainingJobName",
    "CreationTime": "CreationTime",
    "Status": "TrainingJobStatus",
}


def client(hostfile: str | os.PathLike[str] | None = None) -> Any:
    """Returns a SageMaker client for training jobs on this machine, or on the hostfile's."""
    boto3 = require("boto3", "ringfuse.jobs.client")
    from botocore.awsrequest import AWSResponse
    from botocore.config import Config

    def take(
        params: dict[str, Any], model: Any, context: dict[str, Any], **_: Any
    ) -> dict[str, Any]:
        if model.name not in ANSWERED:
            raise NotImplementedError(
                f"Ringfuse does not answer {model.name}, only {', '.join(sorted(ANSWERED))}"
            )
        check_parameters(model, params)
        context["ringfuse"] = params
        return {}

    def answer(model: Any, context: dict[str, Any], **_: Any) -> tuple[Any, dict[str, Any]]:
        try:
            status, body = 200, answer_call(model.name, context["ringfuse"], hostfile)
        except BadRequest as error:
            status, body = 400, {"Error": {"Code": error.code, "Message": str(error)}}
        body["ResponseMetadata"] = response_metadata(status)
        return AWSResponse("", status, {}, None), body

    # With keys, a region and fixed defaults, botocore asks no metadata service for them.
    made = boto3.session.Session("unused", "unused", region_name="us-east-1").client(
        "sagemaker",
        endpoint_url=NOWHERE,
        config=Config(parameter_validation=False, defaults_mode="legacy"),
    )
    made.meta.events.register_first("provide-client-params.sagemaker", take)
    made.meta.events.register_last("before-call.sagemaker", answer)
    return made


def response_metadata(status: int) -> dict[str, Any]:
    return {"HTTPStatusCode": status, "HTTPHeaders": {}, "RetryAttempts": 0}


def check_parameters(operation: Any, params: dict[str, Any]) -> None:
    from botocore.validate import validate_parameters

    if operation.name not in ("CreateTrainingJob", "UpdateTrainingJob"):  # Those ask less than AWS.
        validate_parameters(params, operation.input_shape)


def answer_call(operation: str, params: dict[str, Any], hostfile: Any) -> dict[str, Any]:
    if operation == "CreateTrainingJob":
        return {"TrainingJobArn": service.create(params, Path.cwd(), hostfile).arn}
    if operation == "UpdateTrainingJob":
        return {"TrainingJobArn": service.update(params).arn}
    if operation == "DescribeTrainingJob":
        return queries.describe(params["TrainingJobName"])
    if operation == "StopTrainingJob":
        queries.stop(params["TrainingJobName"])
        return {}
    if operation == "ListTags":
        name = params["ResourceArn"].rpartition("/")[2]
        return {"Tags": find_record(name).request().body.get("Tags", [])}
    return _list(params)


def _list(params: dict[str, Any]) -> dict[str, Any]:
    key = _SORT_KEYS.get(params.get("SortBy", "CreationTime"))
    if key is None or params.get("SortOrder", "Descending") not in ("Ascending", "Descending"):
        raise BadRequest(
            f"SortBy is one of {', '.join(_SORT_KEYS)}; SortOrder, Ascending or Descending"
        )
    jobs = sorted(
        queries.summaries(),
        key=lambda job: (job[key], job["TrainingJobName"]),
        reverse=params.get("SortOrder") != "Ascending",
    )
    # The token names the last job given, so that new jobs do not shift the pages.
    if token := params.get("NextToken"):
        names = [job["TrainingJobName"] for job in jobs]
        if token not in names:
            raise BadRequest(f"NextToken {token!r} is not valid")
        jobs = jobs[names.index(token) + 1 :]
    jobs = [job for job in jobs if _matches(job, params)]
    page = jobs[: params.get("MaxResults", 10)]
    more = {"NextToken": page[-1]["TrainingJobName"]} if len(page) < len(jobs) else {}
    return {"TrainingJobSummaries": page, **more}


def _matches(job: dict[str, Any], params: dict[str, Any]) -> bool:
    from botocore.utils import parse_to_aware_datetime

    def bound(name: str, otherwise: datetime) -> Any:
        return parse_to_aware_datetime(params.get(name, otherwise.replace(tzinfo=timezone.utc)))

    return (
        params.get("NameContains", "") in job["TrainingJobName"]
        and params.get("StatusEquals") in (None, job["TrainingJobStatus"])
        and not params.keys() & {"WarmPoolStatusEquals", "TrainingPlanArnEquals"}
        and all(
            bound(f"{when}After", datetime.min) < job[when] < bound(f"{when}Before", datetime.max)
            for when in ("CreationTime", "LastModifiedTime")
        )
    )
