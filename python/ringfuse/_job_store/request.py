"""A CreateTrainingJob request, and what a job asks of it."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._base.spelling import nearest
from .._storage.store import is_local, join
from . import hyperparameters
from .errors import BadRequest

ML_ROOT = "/opt/ml"
OUTPUT_FOLDERS = {"model": "model", "output": "output/data"}
_ONE_GROUP = "homogeneousCluster"
ACCOUNT = "000000000000"  # No real one.


class SyncedFolder(NamedTuple):
    path: str
    uri: str


class Request:
    def __init__(self, body: dict[str, Any], folder: Path) -> None:
        self.body = body
        self.folder = folder
        self.name: str = body["TrainingJobName"]
        self.algorithm: dict[str, Any] = body.get("AlgorithmSpecification", {})
        self.channels: list[dict[str, Any]] = body.get("InputDataConfig", [])
        self.environment: dict[str, str] = body.get("Environment", {})
        self.settings = hyperparameters.settings_in(body["HyperParameters"], folder)
        self.arn = f"arn:aws:sagemaker:local:{ACCOUNT}:training-job/{self.name}"

    @functools.cached_property
    def groups(self) -> list[dict[str, Any]]:
        """As `resourceconfig.json` has them."""
        resources = self.body.get("ResourceConfig", {})
        groups, first = [], 1
        for group in resources.get("InstanceGroups") or [resources]:
            numbers = range(first, first := first + group.get("InstanceCount", 1))
            groups.append(
                {
                    "instance_group_name": group.get("InstanceGroupName", _ONE_GROUP),
                    "instance_type": group.get("InstanceType", "local"),
                    "hosts": sorted(f"algo-{number}" for number in numbers),
                }
            )
        return groups

    def hosts_in(self, group_names: list[str] | None = None) -> list[str]:
        """No names stand for all groups."""
        return sorted(
            host
            for group in self.groups
            if not group_names or group["instance_group_name"] in group_names
            for host in group["hosts"]
        )

    @property
    def hosts(self) -> list[str]:
        return self.hosts_in()

    @property
    def distribution_hosts(self) -> list[str]:
        return self.hosts_in(self.settings.get("distribution_instance_groups"))

    def hosts_of(self, channel: Mapping[str, Any]) -> list[str]:
        return self.hosts_in(
            channel["DataSource"].get("S3DataSource", {}).get("InstanceGroupNames")
        )

    def channels_on(self, host: str) -> list[dict[str, Any]]:
        return [channel for channel in self.channels if host in self.hosts_of(channel)]

    def mode_of(self, channel: Mapping[str, Any]) -> str:
        return str(channel.get("InputMode") or self.algorithm.get("TrainingInputMode", "File"))

    @property
    def compresses(self) -> bool:
        return bool(self.body["OutputDataConfig"].get("CompressionType") != "NONE")

    @property
    def kms_key(self) -> str:
        return str(self.body["OutputDataConfig"].get("KmsKeyId", ""))

    def output_uri(self, name: str) -> str:
        """Of the "model" or the "output"."""
        root = self.body["OutputDataConfig"]["S3OutputPath"]
        return join(root, self.name, "output", name + ".tar.gz" * self.compresses)

    @property
    def debug_config(self) -> dict[str, Any] | None:
        """Rules need a hook, so they bring the default one."""
        default = {"S3OutputPath": self.body["OutputDataConfig"]["S3OutputPath"]}
        has_rules = self.body.get("DebugRuleConfigurations")
        return self.body.get("DebugHookConfig") or (default if has_rules else None)

    @property
    def profiler_config(self) -> dict[str, Any] | None:
        """Its rules bring the default one too."""
        if "ProfilerConfig" not in self.body and not self.rules("Profiler"):
            return None
        default = {"S3OutputPath": self.body["OutputDataConfig"]["S3OutputPath"]}
        return {**default, **self.body.get("ProfilerConfig", {})}

    def rules(self, kind: str) -> dict[str, dict[str, str]]:
        """Of "Debug" or "Profiler". With no `rule_to_invoke`, a rule's name stands for it."""
        return {
            (name := rule["RuleConfigurationName"]): {
                "rule_to_invoke": name,
                **rule.get("RuleParameters", {}),
            }
            for rule in self.body.get(f"{kind}RuleConfigurations", [])
        }

    def synced_folders(self) -> dict[str, SyncedFolder]:
        folders = {}
        if config := self.profiler_config:
            given = {k.lower(): v for k, v in config.get("ProfilingParameters", {}).items()}
            path = os.path.normpath(given.get("localpath") or f"{ML_ROOT}/output/profiler")
            uri = join(config["S3OutputPath"], self.name, "profiler-output")
            folders["profiler"] = SyncedFolder(path, uri)
        if config := self.debug_config:
            path = config.get("LocalPath", f"{ML_ROOT}/output/tensors")
            uri = join(config["S3OutputPath"], self.name, "debug-output")
            folders["debug"] = SyncedFolder(path, uri)
        if config := self.body.get("CheckpointConfig"):
            path = config.get("LocalPath", f"{ML_ROOT}/checkpoints")
            folders["checkpoints"] = SyncedFolder(path, config["S3Uri"])
        if config := self.body.get("TensorBoardOutputConfig"):
            path = config.get("LocalPath", f"{ML_ROOT}/output/tensorboard")
            uri = join(config["S3OutputPath"], self.name, "tensorboard-output")
            folders["tensorboard"] = SyncedFolder(path, uri)
        if root := self.settings.get("s3_output"):
            uri = join(root, self.name, "output/intermediate")
            folders["intermediate"] = SyncedFolder(f"{ML_ROOT}/output/intermediate", uri)
        return folders

    def check(self) -> None:
        """The rules that span fields."""
        if "program" not in self.settings and not self.algorithm.get("ContainerEntrypoint"):
            raise BadRequest(
                "HyperParameters.sagemaker_program is required, or else "
                "AlgorithmSpecification.ContainerEntrypoint: there is no image to say what to run"
            )
        if self.body.get("EnableNetworkIsolation"):
            raise BadRequest(
                "EnableNetworkIsolation is true, but a job's script has this machine's network. "
                "Set it to false, or run the job on machines that have no way out"
            )
        if self.kms_key and is_local(path := self.body["OutputDataConfig"]["S3OutputPath"]):
            raise BadRequest(
                f"OutputDataConfig.KmsKeyId is set, but only S3 can apply it, and {path} is a "
                "local path. Give an s3:// path, or remove the key"
            )
        resources = self.body.get("ResourceConfig", {})
        if "InstanceCount" in resources and resources.get("InstanceGroups"):
            raise BadRequest("ResourceConfig takes InstanceCount or InstanceGroups, not both")
        self._check_groups("distribution_instance_groups", self.settings)
        for index, channel in enumerate(self.channels):
            if len(channel["DataSource"]) != 1:
                raise BadRequest(
                    f"InputDataConfig[{index}].DataSource needs either S3DataSource or "
                    "FileSystemDataSource"
                )
            self._check_groups("InstanceGroupNames", channel["DataSource"].get("S3DataSource", {}))

    def _check_groups(self, field: str, parent: Mapping[str, Any]) -> None:
        known = [group["instance_group_name"] for group in self.groups]
        for name in parent.get(field, []):
            if name not in known:
                raise BadRequest(f"{field} has {name}, which is no group{nearest(name, known)}")
