"""Takes over every call of botocore's clients in this process, but for those to S3."""

from __future__ import annotations

import functools
import os
import sys
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Callable

from ...._base.environment import is_replaced
from ...._base.optional import require
from ...._capture.patching import wrap
from ...._job_store.errors import BadRequest
from ...._job_store.fields import Place
from ...._job_store.request import ACCOUNT
from ...._job_store.schema import CREATE
from ..client import ANSWERED, NOWHERE, answer_call, check_parameters, response_metadata
from . import identity, logs, telemetry
from .collections import with_collections_merged
from .model_trainer import as_script_mode

_Answer = Callable[[dict[str, Any]], dict[str, Any]]
_OTHERS: dict[str, Any] = {"logs": logs.ANSWERS, **identity.ANSWERS}

_hostfile: str | None = None
_is_active = _has_said_so = False
_in_s3_call = ContextVar("in_s3_call", default=False)


def activate(hostfile: str | os.PathLike[str] | None = None) -> None:
    """From now on SageMaker's SDK and boto3 run training jobs here, or on the hostfile's machines.

    S3 stays the user's own. Any other call to AWS raises, from any client of this process.
    """
    global _hostfile
    _hostfile = None if hostfile is None else os.path.abspath(hostfile)
    require("boto3", "ringfuse.jobs.activate")
    _take_over()
    _say_so()


def on_import(module: str) -> None:
    """Of botocore's clients, or of a part of the SDK that has telemetry."""
    if is_replaced("sagemaker"):
        _take_over()
    if _is_active and module.startswith("sagemaker."):
        telemetry.turn_off_in(module)


def _take_over() -> None:
    global _is_active
    if _is_active:
        return
    _is_active = True
    from botocore.client import BaseClient
    from botocore.signers import RequestSigner

    # Events are copied into each client as it is made, so they would miss those that exist.
    wrap(BaseClient, "_make_api_call", _call)
    wrap(RequestSigner, "sign", _sign)
    telemetry.turn_off()


def _say_so() -> None:
    global _has_said_so
    if not _has_said_so:
        _has_said_so = True
        message = "SageMaker's training jobs run here, and nothing but calls to S3 goes to AWS"
        print(f"ringfuse: {message}", file=sys.stderr)


def _call(send: Callable[..., Any], client: Any, operation: str, params: dict[str, Any]) -> Any:
    service = client.meta.service_model.service_name
    if _in_s3_call.get():  # The user's credentials may come from STS or SSO.
        return send(client, operation, params)
    if client.meta.endpoint_url == NOWHERE:  # From `client()`, with a hostfile of its own.
        return send(client, operation, params)
    if service == "s3":
        _refuse_made_up_bucket(params.get("Bucket", ""))
        return _for_s3(send, client, operation, _for_store_at(client.meta.endpoint_url, params))
    answer = _answer_for(service, operation)
    _say_so()
    check_parameters(client.meta.service_model.operation_model(operation), params)
    try:
        return {**answer(params), "ResponseMetadata": response_metadata(200)}
    except BadRequest as error:
        body = {"Error": {"Code": error.code, "Message": str(error)}}
        kind = client.exceptions.from_code(error.code)
        raise kind({**body, "ResponseMetadata": response_metadata(400)}, operation) from None


def _sign(sign: Callable[..., Any], signer: Any, *args: Any, **options: Any) -> Any:
    """A presigned URL needs credentials too, and makes no call of its own."""
    signs = functools.partial(sign, signer, *args, **options)
    return _for_s3(signs) if signer.signing_name == "s3" else signs()


def _for_s3(function: Callable[..., Any], *args: Any) -> Any:
    token = _in_s3_call.set(True)
    try:
        return function(*args)
    finally:
        _in_s3_call.reset(token)


def _create(request: dict[str, Any]) -> dict[str, Any]:
    # First, so that a malformed one gets its usual error.
    CREATE.check({k: v for k, v in request.items() if k != "distribution"}, Place(Path.cwd()))
    request = with_collections_merged(as_script_mode(request))
    return answer_call("CreateTrainingJob", request, _hostfile)


def _describe(params: dict[str, Any]) -> dict[str, Any]:
    job = answer_call("DescribeTrainingJob", params, _hostfile)
    return {**job, "OutputDataConfig": {"KmsKeyId": "", **job["OutputDataConfig"]}}  # For `attach`.


def _answer_for(service: str, operation: str) -> _Answer:
    if (service, operation) == ("sagemaker", "CreateTrainingJob"):
        return _create
    if (service, operation) == ("sagemaker", "DescribeTrainingJob"):
        return _describe
    if service == "sagemaker" and operation in ANSWERED:
        return lambda params: answer_call(operation, params, _hostfile)
    if operation in _OTHERS.get(service, ()):
        answer: _Answer = _OTHERS[service][operation]
        return answer
    raise NotImplementedError(
        f"Ringfuse does not answer {service}'s {operation}. While it stands in for SageMaker, "
        "only calls to S3 go to AWS; make this one from another process"
    )


def _refuse_made_up_bucket(bucket: str) -> None:
    """The SDK would make it, in the user's real S3, and anyone may own that name."""
    if str(bucket).startswith("sagemaker-") and str(bucket).endswith(f"-{ACCOUNT}"):
        raise ValueError(
            "no default bucket is configured. Give Session(default_bucket=NAME), or set "
            "SageMaker.PythonSDK.Modules.Session.DefaultS3Bucket in the SDK's config.yaml"
        )


def _for_store_at(endpoint: str, params: dict[str, Any]) -> dict[str, Any]:
    """SDK 2 uploads code under AWS's own KMS key, which no other store has."""
    is_code = str(params.get("Key")).endswith("/sourcedir.tar.gz")
    if not is_code or ".amazonaws.com" in endpoint or params.get("SSEKMSKeyId"):
        return params
    return {key: value for key, value in params.items() if key != "ServerSideEncryption"}
