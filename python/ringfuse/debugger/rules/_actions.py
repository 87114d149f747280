"""What a rule does when it fires."""

from __future__ import annotations

import os
from typing import Any

from ..._base.documents import load_json
from ..._base.spelling import nearest
from ..._job_store.queries import running_jobs, stop

_STOP = "stoptraining"
_MESSAGES = ("email", "sms")


def parse_actions(text: str | None) -> list[dict[str, Any]]:
    if not text or not text.strip():
        return []
    try:
        given = load_json(text.replace('\\"', '"'))  # SageMaker's SDK escapes every quote.
        actions = [{key.lower(): v for key, v in each.items()} for each in _listed(given)]
        names = [str(action["name"]).lower() for action in actions]
    except (ValueError, KeyError, AttributeError) as error:
        raise ValueError(
            f'the actions must be JSON such as {{"name": "{_STOP}"}}, not {text}: {error}'
        ) from None
    for name in names:
        if name not in (_STOP, *_MESSAGES):
            raise ValueError(f"there is no action {name}{nearest(name, (_STOP, *_MESSAGES))}")
    return [{**action, "name": name} for action, name in zip(actions, names)]


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def stop_action(prefix: str | None) -> dict[str, Any]:
    return {"name": _STOP, "training_job_prefix": prefix}


def take(action: dict[str, Any], reason: str) -> str:
    """Returns a sentence about what was done."""
    if action["name"] != _STOP:
        return f"No {action['name']} was sent, since Ringfuse sends none."
    own = os.environ.get("TRAINING_JOB_NAME")
    if not (prefix := action.get("training_job_prefix") or own):
        return "Nothing was stopped, since the action has no training_job_prefix."
    try:
        names = [prefix] if prefix == own else running_jobs(prefix)
        if len(names) != 1:
            return f"Nothing was stopped, since {len(names)} running jobs start with {prefix}."
        stop(names[0], reason)
    except (OSError, ValueError) as error:
        return f"Nothing was stopped: {error}."
    return f"The job {names[0]} was told to stop."
