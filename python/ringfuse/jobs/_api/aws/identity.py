"""STS and IAM. A job runs as the user, so every role exists, and may do anything."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from ...._job_store.request import ACCOUNT

_ROLE = "ringfuse"
_TRUST = {"Effect": "Allow", "Principal": {"Service": "sagemaker.amazonaws.com"}}


def _caller(_: dict[str, Any]) -> dict[str, Any]:
    arn = f"arn:aws:sts::{ACCOUNT}:assumed-role/{_ROLE}/local"
    return {"UserId": _ROLE, "Account": ACCOUNT, "Arn": arn}


def _role(params: dict[str, Any]) -> dict[str, Any]:
    name = params["RoleName"]
    policy = {"Version": "2012-10-17", "Statement": [{**_TRUST, "Action": "sts:AssumeRole"}]}
    role = {"Path": "/", "RoleName": name, "RoleId": name, "AssumeRolePolicyDocument": policy}
    arn, made = f"arn:aws:iam::{ACCOUNT}:role/{name}", datetime.fromtimestamp(0, timezone.utc)
    return {"Role": {**role, "Arn": arn, "CreateDate": made}}


def _simulation(params: dict[str, Any]) -> dict[str, Any]:
    results = [
        {"EvalActionName": each, "EvalDecision": "allowed"} for each in params["ActionNames"]
    ]
    return {"EvaluationResults": results, "IsTruncated": False}


ANSWERS: dict[str, Any] = {
    "sts": {"GetCallerIdentity": _caller},
    "iam": {"GetRole": _role, "SimulatePrincipalPolicy": _simulation},
}
