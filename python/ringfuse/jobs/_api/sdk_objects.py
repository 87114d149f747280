"""Turns the arguments of SageMaker's SDK, as its objects or as dicts, into request fields."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ..._job_store.errors import BadRequest

# The SDK's argument names, which a dict may use in place of the request's.
_FIELD_NAMES = {
    "s3_output_path": "S3OutputPath",
    "container_local_output_path": "LocalPath",
    "hook_parameters": "HookParameters",
    "collection_configs": "CollectionConfigurations",
    "system_monitor_interval_millis": "ProfilingIntervalInMilliseconds",
    "disable_profiler": "DisableProfiler",
    "name": "RuleConfigurationName",
    "rule_parameters": "RuleParameters",
}
_PROFILER_RULES = {
    *("BatchSize", "CPUBottleneck", "Dataloader", "GPUMemoryIncrease", "IOBottleneck"),
    *("LoadBalancing", "LowGPUUtilization", "MaxInitializationTime", "OverallFrameworkMetrics"),
    *("OverallSystemUsage", "ProfilerReport", "StepOutlier"),
    *("Straggler", "CommunicationBound", "SmallCollectives", "CoreOversubscription"),
}


def fields_of(given: Any, argument: str) -> dict[str, Any]:
    for method in (
        "_to_request_dict",
        "to_debugger_rule_config_dict",
        "to_profiler_rule_config_dict",
    ):
        if hasattr(given, method):
            return dict(getattr(given, method)())
    if not isinstance(given, Mapping):
        raise BadRequest(f"{argument} takes the SDK's object or a dict, not {given!r}")
    return {_FIELD_NAMES.get(key) or key: value for key, value in given.items()}


def config_of(given: Any, argument: str, output_path: Any) -> dict[str, Any] | None:
    """True stands for the defaults."""
    if given is None or given is False:
        return None
    fields = {} if given is True else fields_of(given, argument)
    return {**fields, "S3OutputPath": fields.get("S3OutputPath") or output_path}


def debugging_fields(rules: Iterable[Any], hook: Any, job: str, output_path: Any) -> dict[str, Any]:
    for_debugger: list[Any] = []
    for_profiler: list[Any] = []
    collections: list[Any] = []
    for rule in map(copy.deepcopy, rules):
        if hasattr(rule, "prepare_actions"):
            rule.prepare_actions(job)
        fields = fields_of(rule, "rules")
        invoked = fields.get("RuleParameters", {}).get("rule_to_invoke")
        profiles = hasattr(rule, "to_profiler_rule_config_dict") or invoked in _PROFILER_RULES
        (for_profiler if profiles else for_debugger).append(fields)
        collections += getattr(rule, "collection_configs", None) or []
    config = config_of(
        True if hook is None and for_debugger else hook, "debugger_hook_config", output_path
    )
    if config is not None:
        collections += config.get("CollectionConfigurations") or []
        described = (fields_of(each, "collection_configs") for each in collections)
        by_name = {each.get("CollectionName"): each for each in described}
        config["CollectionConfigurations"] = list(by_name.values()) or None
    return {
        "DebugHookConfig": config,
        "DebugRuleConfigurations": for_debugger or None,
        "ProfilerRuleConfigurations": for_profiler or None,
    }


def channels_of(inputs: Any) -> list[dict[str, Any]]:
    def channel(given: Any) -> Mapping[str, Any]:
        if isinstance(given, (str, os.PathLike)):
            source = {
                "S3DataType": "S3Prefix",
                "S3Uri": given,
                "S3DataDistributionType": "FullyReplicated",
            }
            return {"DataSource": {"S3DataSource": source}}
        return fields_of(getattr(given, "config", given), "inputs")

    named = (
        inputs if isinstance(inputs, Mapping) else {} if inputs is None else {"training": inputs}
    )
    return [{**channel(given), "ChannelName": name} for name, given in named.items()]
