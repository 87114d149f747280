"""What a script finds on its host: the config files, the `SM_*` variables, and its arguments."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._base.environment import PROFILE_VARIABLE, profile_spec
from ..._job_store import hyperparameters
from ..._job_store.request import ML_ROOT, Request
from .._code import code_uri, program_of

FOLDERS = ("code", "input/config", "input/data", "model", "output/data", "output/intermediate")

_UNDER_ML_ROOT = re.compile(rf"(?<![\w./-]){ML_ROOT}(?![\w.-])")
_HOUSEKEEPING = {
    *("program", "submit_directory", "dependencies", "container_log_level", "job_name", "region"),
    *("enable_cloudwatch_metrics", "json_arguments", *hyperparameters.ALSO_RESERVED),
}
_CONFIG_FILES = ("DebugHookConfig", "ProfilerConfig", "TensorBoardOutputConfig", "CheckpointConfig")
_DESCRIBED_IN = {
    "checkpoints": "checkpointconfig",
    "debug": "debughookconfig",
    "tensorboard": "tensorboardoutputconfig",
}
# The keys of SM_TRAINING_ENV that are variables too.
_EXPORTED = (
    *("hosts", "network_interface_name", "user_entry_point", "resource_config"),
    *("input_data_config", "output_data_dir", "current_host", "current_instance_type"),
    *("current_instance_group", "current_instance_group_hosts", "instance_groups"),
    *("instance_groups_dict", "distribution_instance_groups", "is_hetero", "module_name"),
    *("log_level", "framework_module", "input_dir", "input_config_dir", "output_dir", "num_cpus"),
    *("num_gpus", "num_neurons", "model_dir", "module_dir", "output_intermediate_dir"),
)


@dataclass(frozen=True)
class ScriptMode:
    request: Request
    host: str
    root: str  # Where the script sees its base directory.
    interface: str
    cpus: int
    gpus: int

    def relocate(self, value: Any) -> Any:
        """Moves the paths in a value of the request from /opt/ml to the root."""
        if isinstance(value, dict):
            return {key: self.relocate(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.relocate, value))
        return _UNDER_ML_ROOT.sub(lambda _: self.root, value) if isinstance(value, str) else value

    def arguments(self) -> list[str]:
        values = self._hyperparameters()
        if not self.request.settings.get("json_arguments"):
            return hyperparameters.as_arguments(values)
        texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in values.items()}
        return [word for key, text in texts.items() for word in (f"--{key}", text)]

    def config_files(self) -> dict[str, Any]:
        body = self.request.body
        files = {
            "hyperparameters": body["HyperParameters"],
            "resourceconfig": self._resources(),
            "inputdataconfig": self._channels(),
            **{name.lower(): body[name] for name in _CONFIG_FILES if name in body},
        }
        for folder, name in _DESCRIBED_IN.items():
            if synced := self.request.synced_folders().get(folder):
                files[name] = {**files.get(name, {}), "LocalPath": synced.path}
        return {f"{name}.json": self.relocate(content) for name, content in files.items()}

    def variables(self) -> dict[str, str]:
        request, whole = self.request, self._training_env()
        values = {
            **{name: whole[name] for name in _EXPORTED},
            "hps": whole["hyperparameters"],
            "framework_params": whole["additional_framework_parameters"],
            "channels": sorted(whole["channel_input_dirs"]),
            "user_args": self.arguments(),
            "training_env": whole,
            # As SDK 3's drivers have them.
            "host_count": len(request.hosts),
            "current_host_rank": request.hosts.index(self.host),
            "master_addr": request.hosts[0],
            "source_dir": f"{self.root}/code",
            "entry_script": whole["user_entry_point"],
            "input_data_dir": f"{self.root}/input/data",
            "output_failure": f"{self.root}/output/failure",
            **{f"channel_{name}": path for name, path in whole["channel_input_dirs"].items()},
            **{f"hp_{key.replace('-', '_')}": v for key, v in whole["hyperparameters"].items()},
            **{f"hp_{key}": value for key, value in whole["hyperparameters"].items()},
        }
        region = request.settings.get("region") or os.environ.get("AWS_DEFAULT_REGION", "local")
        return {
            **{f"SM_{k.upper()}": _as_text(v) for k, v in values.items() if "=" not in k},
            **dict.fromkeys(("TRAINING_JOB_NAME", "SAGEMAKER_JOB_NAME"), request.name),
            "TRAINING_JOB_ARN": request.arn,
            "CURRENT_HOST": self.host,
            "SAGEMAKER_REGION": region,
            "SAGEMAKER_BASE_DIR": self.root,
            **self._debugger_variables(),
            **self.profiler_variables(self.root, self.relocate),
        }

    def profiler_variables(self, root: str, locate: Callable[[str], object]) -> dict[str, str]:
        """For a process that sees the base directory at `root`."""
        if not (synced := self.request.synced_folders().get("profiler")):
            return {}
        path = f"{root}/input/config/profilerconfig.json"
        config = self.request.profiler_config
        return {PROFILE_VARIABLE: profile_spec(str(locate(synced.path)), config, path)}

    def _debugger_variables(self) -> dict[str, str]:
        if not (synced := self.request.synced_folders().get("debug")):
            return {}
        from .._debug_config import hook_variables  # Here, since it loads NumPy.

        board = f"{self.root}/input/config/tensorboardoutputconfig.json"
        variables = hook_variables(self.request, self.relocate(synced.path))
        return {**variables, "TENSORBOARD_CONFIG_FILE_PATH": board}

    def _hyperparameters(self) -> Any:
        return self.relocate(hyperparameters.for_script(self.request.body["HyperParameters"]))

    def _group(self) -> dict[str, Any]:
        return next(group for group in self.request.groups if self.host in group["hosts"])

    def _resources(self) -> dict[str, Any]:
        return {
            "current_host": self.host,
            "hosts": self.request.hosts,
            "network_interface_name": self.interface,
            "current_instance_type": self._group()["instance_type"],
            "current_group_name": self._group()["instance_group_name"],
            "instance_groups": self.request.groups,
        }

    def _channels(self) -> dict[str, Any]:
        return {
            channel["ChannelName"]: {
                "TrainingInputMode": self.request.mode_of(channel),
                "S3DistributionType": channel["DataSource"]
                .get("S3DataSource", {})
                .get("S3DataDistributionType", "FullyReplicated"),
                "RecordWrapperType": channel.get("RecordWrapperType", "None"),
                **{key: channel[key] for key in ["ContentType"] if key in channel},
            }
            for channel in self.request.channels_on(self.host)
        }

    def _training_env(self) -> dict[str, Any]:
        request, root, group = self.request, self.root, self._group()
        groups = {each["instance_group_name"]: each for each in request.groups}
        program, leader = program_of(request), request.distribution_hosts[0]
        reserved = {
            hyperparameters.PREFIX + name: value
            for name, value in request.settings.items()
            if name not in _HOUSEKEEPING
        }
        return {
            "additional_framework_parameters": self.relocate(reserved),
            "channel_input_dirs": {name: f"{root}/input/data/{name}" for name in self._channels()},
            "current_host": self.host,
            "current_instance_group": group["instance_group_name"],
            "current_instance_group_hosts": group["hosts"],
            "current_instance_type": group["instance_type"],
            "distribution_hosts": request.distribution_hosts,
            "distribution_instance_groups": request.settings.get(
                "distribution_instance_groups", []
            ),
            "framework_module": None,
            "hosts": request.hosts,
            "hyperparameters": self._hyperparameters(),
            "input_config_dir": f"{root}/input/config",
            "input_data_config": self._channels(),
            "input_dir": f"{root}/input",
            "instance_groups": list(groups),
            "instance_groups_dict": groups,
            "is_hetero": len(groups) > 1,
            "is_master": self.host == leader,
            "job_name": request.name,
            "log_level": request.settings.get("container_log_level", 20),
            "master_hostname": leader,
            "model_dir": f"{root}/model",
            "module_dir": code_uri(request) or f"{root}/code",
            "module_name": program and program.removesuffix(".py"),
            "network_interface_name": self.interface,
            "num_cpus": self.cpus,
            "num_gpus": self.gpus,
            "num_neurons": 0,
            "output_data_dir": f"{root}/output/data",
            "output_dir": f"{root}/output",
            "output_intermediate_dir": f"{root}/output/intermediate",
            "resource_config": self._resources(),
            "user_entry_point": program,
        }


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
