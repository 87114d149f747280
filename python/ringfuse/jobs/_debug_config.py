"""Turns a request's debugger fields into the variables that start capture. It loads NumPy."""

from __future__ import annotations

from typing import Any

from .._base.environment import DEBUG_VARIABLE
from .._job_store.errors import BadRequest
from .._job_store.request import Request
from ..debugger import _config
from ..debugger._evaluation import needs_of


def hook_variables(request: Request, folder: str) -> dict[str, str]:
    """They turn capture on. A `BadRequest` says what is wrong with the config or a rule."""
    needed: dict[str, Any] = {}
    for index, parameters in enumerate(request.rules("Debug").values()):
        try:
            needed |= needs_of(parameters)
        except ValueError as error:
            raise BadRequest(f"DebugRuleConfigurations[{index}].RuleParameters: {error}") from None
    try:
        return {DEBUG_VARIABLE: _config.for_runner(request.debug_config, folder, needed)}
    except ValueError as error:
        raise BadRequest(f"DebugHookConfig: {error}") from None
