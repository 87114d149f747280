"""`Estimator`: a request for a training job, in the words of SageMaker's Python SDK."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Union

from ..._base.spelling import nearest
from ..._job_store import queries
from ..._job_store.records import find_record, jobs_folder
from . import service
from .sdk_objects import channels_of, config_of, debugging_fields, fields_of
from .viewing import tensorboard_beside

_Location = Union[str, "os.PathLike[str]"]
_FOR_AWS = (
    *("role", "instance_type", "framework_version", "py_version", "image_uri"),
    *("sagemaker_session", "volume_size", "volume_kms_key"),
    *("keep_alive_period_in_seconds", "tags", "subnets", "security_group_ids"),
    *("use_spot_instances", "max_wait"),
    *("enable_sagemaker_metrics", "code_location", "script_mode"),
    *("training_repository_access_mode", "training_repository_credentials_provider_arn"),
    *("enable_infra_check", "enable_remote_debug", "enable_session_tag_chaining", "training_plan"),
    "instance_placement_config",
)


class TrainingJobFailed(RuntimeError):
    """Its message ends with the job's `FailureReason`."""


class _TrainingJob:
    def __init__(self, name: str) -> None:
        self.name = self.job_name = name

    def describe(self) -> dict[str, Any]:
        return queries.describe(self.name)

    def stop(self) -> None:
        queries.stop(self.name)

    def wait(self, logs: str | bool = "All") -> None:
        service.follow(self.name, len if logs in (False, None, "None") else service.print_at_once)
        if reason := self.describe().get("FailureReason"):
            raise TrainingJobFailed(f"the job {self.name} failed: {reason}")


class Estimator:
    """Runs `entry_point` as a training job. docs/jobs.md explains the arguments."""

    def __init__(
        self,
        entry_point: _Location | None = None,
        source_dir: _Location | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        instance_count: int | None = None,
        distribution: Mapping[str, Any] | str | None = None,
        output_path: _Location | None = None,
        *,
        base_job_name: str | None = None,
        checkpoint_local_path: str | None = None,
        checkpoint_s3_uri: _Location | None = None,
        container_arguments: Iterable[str] | None = None,
        container_entry_point: Iterable[str] | None = None,
        container_log_level: int = 20,
        debugger_hook_config: Any = None,
        dependencies: Iterable[_Location] | None = None,
        disable_output_compression: bool = False,
        disable_profiler: bool | None = None,
        enable_network_isolation: bool | None = None,
        encrypt_inter_container_traffic: bool | None = None,
        environment: Mapping[str, str] | None = None,
        hostfile: _Location | None = None,
        input_mode: str = "File",
        instance_groups: Iterable[Any] | None = None,
        max_retry_attempts: int | None = None,
        max_run: int = 24 * 3600,
        metric_definitions: Iterable[Mapping[str, str]] | None = None,
        model_channel_name: str = "model",
        model_dir: str | bool | None = None,
        model_uri: _Location | None = None,
        output_kms_key: str | None = None,
        profiler_config: Any = None,
        rules: Iterable[Any] | None = None,
        tensorboard_output_config: Any = None,
        **for_aws: Any,
    ) -> None:
        for name in for_aws.keys() - _FOR_AWS:
            advice = nearest(name, [*inspect.signature(Estimator).parameters, *_FOR_AWS])
            raise TypeError(f"Estimator has no argument {name}{advice}")
        self.entry_point = entry_point
        self.source_dir = source_dir
        self.instance_count = instance_count
        self.distribution = distribution
        self.output_path = output_path or jobs_folder().with_name("output")
        self.base_job_name = base_job_name
        self.checkpoint_local_path = checkpoint_local_path
        self.checkpoint_s3_uri = checkpoint_s3_uri
        self.container_arguments = _listed("container_arguments", container_arguments)
        self.container_entry_point = _listed("container_entry_point", container_entry_point)
        self.container_log_level = container_log_level
        self.debugger_hook_config = debugger_hook_config
        self.dependencies = _listed("dependencies", dependencies)
        self.disable_output_compression = disable_output_compression
        self.disable_profiler = disable_profiler
        self.enable_network_isolation = enable_network_isolation
        self.encrypt_inter_container_traffic = encrypt_inter_container_traffic
        self.environment = environment
        self.hostfile = hostfile
        self.input_mode = input_mode
        self.instance_groups = _listed("instance_groups", instance_groups)
        self.max_retry_attempts = max_retry_attempts
        self.max_run = max_run
        self.metric_definitions = _listed("metric_definitions", metric_definitions)
        self.model_channel_name = model_channel_name
        self.model_dir = model_dir
        self.model_uri = model_uri
        self.output_kms_key = output_kms_key
        self.profiler_config = profiler_config
        self.rules = _listed("rules", rules)
        self.tensorboard_output_config = tensorboard_output_config
        self.latest_training_job: _TrainingJob | None = None
        self._hyperparameters = dict(hyperparameters or {})
        self._ignored = [name for name, value in for_aws.items() if value is not None]

    def hyperparameters(self) -> dict[str, str]:
        """As the request has them: each value is JSON."""
        values = {
            **self._hyperparameters,
            **({"model_dir": self.model_dir} if self.model_dir else {}),
        }
        return {str(key): json.dumps(value, default=_plain) for key, value in values.items()}

    def set_hyperparameters(self, **values: Any) -> None:
        self._hyperparameters.update(values)

    def fit(
        self,
        inputs: Any = None,
        wait: bool = True,
        logs: str | bool = "All",
        job_name: str | None = None,
        experiment_config: Any = None,
        run_tensorboard_locally: bool = False,
    ) -> None:
        """Starts the job. With `wait`, shows its log, and may raise `TrainingJobFailed`."""
        if run_tensorboard_locally and not wait:
            raise ValueError("run_tensorboard_locally needs wait=True; see `ringfuse tensorboard`")
        name = job_name or self._new_name()
        request = self._request(name, inputs, run_tensorboard_locally)
        request["ExperimentConfig"] = experiment_config
        viewer = tensorboard_beside(name) if run_tensorboard_locally else contextlib.nullcontext()
        service.create(request, Path.cwd(), self.hostfile, self._ignored)
        self.latest_training_job = job = _TrainingJob(name)
        if wait:
            with viewer:
                job.wait(logs)

    @property
    def model_data(self) -> str:
        """Where the latest job's model is stored."""
        return find_record(self._latest_name()).request().output_uri("model")

    def latest_job_tensorboard_artifacts_path(self) -> str | None:
        return self._synced_uri("tensorboard")

    def latest_job_debugger_artifacts_path(self) -> str | None:
        return self._synced_uri("debug")

    def _synced_uri(self, folder: str) -> str | None:
        synced = find_record(self._latest_name()).request().synced_folders().get(folder)
        return synced.uri if synced else None

    def _latest_name(self) -> str:
        if self.latest_training_job is None:
            raise ValueError("the Estimator has started no job; call fit first")
        return self.latest_training_job.name

    def _new_name(self) -> str:
        stem = re.sub("[^a-zA-Z0-9]+", "-", Path(self.entry_point or "").stem).strip("-")
        when = datetime.now(timezone.utc).strftime("%Y-%m-%d-%H-%M-%S-%f")[:-3]
        return f"{(self.base_job_name or stem or 'job')[: 62 - len(when)]}-{when}"

    def _request(self, name: str, inputs: Any, needs_tensorboard: bool) -> dict[str, Any]:
        settings = {
            "program": self.entry_point,
            "submit_directory": self.source_dir,
            "dependencies": self.dependencies or None,
            "container_log_level": self.container_log_level,
            "job_name": name,
        }
        reserved = {
            f"sagemaker_{k}": json.dumps(v, default=_plain) for k, v in settings.items() if v
        }
        channels = channels_of(inputs)
        channels += channels_of(
            {self.model_channel_name: self.model_uri} if self.model_uri else None
        )
        tensorboard = self.tensorboard_output_config
        if tensorboard is None and needs_tensorboard:
            tensorboard = True
        profiler = {"DisableProfiler": True} if self.disable_profiler else self.profiler_config
        groups = [fields_of(group, "instance_groups") for group in self.instance_groups]
        checkpoints = {"S3Uri": self.checkpoint_s3_uri, "LocalPath": self.checkpoint_local_path}
        retries = {"MaximumRetryAttempts": self.max_retry_attempts}
        return {
            "TrainingJobName": name,
            "HyperParameters": self.hyperparameters() | reserved,
            "distribution": self._distribution(),
            "AlgorithmSpecification": {
                "TrainingInputMode": self.input_mode,
                "MetricDefinitions": self.metric_definitions or None,
                "ContainerEntrypoint": self.container_entry_point or None,
                "ContainerArguments": self.container_arguments or None,
            },
            "InputDataConfig": channels or None,
            "OutputDataConfig": {
                "S3OutputPath": self.output_path,
                "CompressionType": "NONE" if self.disable_output_compression else None,
                "KmsKeyId": self.output_kms_key,
            },
            "EnableNetworkIsolation": self.enable_network_isolation,
            "EnableInterContainerTrafficEncryption": self.encrypt_inter_container_traffic,
            "ResourceConfig": {
                "InstanceCount": self.instance_count,
                "InstanceGroups": groups or None,
            },
            "StoppingCondition": {"MaxRuntimeInSeconds": self.max_run},
            "CheckpointConfig": checkpoints if any(checkpoints.values()) else None,
            "RetryStrategy": retries if self.max_retry_attempts else None,
            "Environment": self.environment,
            "TensorBoardOutputConfig": config_of(
                tensorboard, "tensorboard_output_config", self.output_path
            ),
            "ProfilerConfig": config_of(profiler, "profiler_config", self.output_path),
            **debugging_fields(self.rules, self.debugger_hook_config, name, self.output_path),
        }

    def _distribution(self) -> Any:
        if not isinstance(self.distribution, Mapping) or "instance_groups" not in self.distribution:
            return self.distribution
        groups = self.distribution["instance_groups"]
        names = [getattr(group, "instance_group_name", group) for group in groups]
        return {**self.distribution, "instance_groups": names}


def _listed(argument: str, items: Iterable[Any] | None) -> list[Any]:
    """`list` would take text apart into letters, and a dict into keys."""
    if items and (isinstance(items, (str, Mapping)) or not isinstance(items, Iterable)):
        raise TypeError(f"{argument} takes a list, not {items!r}")
    return list(items or ())


def _plain(value: Any) -> Any:
    """For paths and NumPy's numbers, which JSON does not know."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
