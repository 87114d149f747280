"""Distribution strategies. Each turns a `Cluster` into a `Launch`, as a user's own does."""

from __future__ import annotations

import importlib
import json
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._job_store.errors import BadRequest


@dataclass(frozen=True)
class Host:
    name: str  # Such as "algo-1".
    address: str  # At which the other hosts reach it.
    ports: Sequence[int]  # Free ones, which no other host of this job has.
    gpus: int
    python: str


@dataclass(frozen=True)
class Cluster:
    hosts: Sequence[Host]  # The first is the leader.
    settings: Mapping[str, Any]  # The hyperparameters that start with "sagemaker_", without that.


@dataclass(frozen=True)
class Process:
    host: Host
    environment: Mapping[str, str] = field(default_factory=dict)
    command: Sequence[str] | None = None  # By default the script, with its arguments.


@dataclass(frozen=True)
class Launch:
    """The job lasts as long as its `processes`, and fails if any process of any kind does."""

    processes: Sequence[Process]
    servers: Sequence[Process] = ()  # Ended as soon as the processes have.
    followers: Sequence[Process] = ()  # Have a few seconds more to end by themselves.
    mpi_options: Sequence[str] | None = None  # Unless None, the processes are an MPI job's ranks.


Strategy = Callable[[Cluster], Launch]


def one_on_each_host(cluster: Cluster) -> Launch:
    return Launch([Process(host) for host in cluster.hosts])


def _slots(cluster: Cluster, total: int | None = None) -> list[Host]:
    """The host of each rank."""
    each = cluster.settings.get("mpi_num_of_processes_per_host")
    if total and not each:
        each = -(-total // len(cluster.hosts))
    slots = [host for host in cluster.hosts for _ in range(each or max(1, host.gpus))]
    if total and total > len(slots):
        raise BadRequest(
            f"HyperParameters.sagemaker_mpi_num_processes is {total}, but the hosts have only "
            f"{len(slots)} slots"
        )
    return slots[:total]


def _places(slots: Sequence[Host]) -> list[tuple[Host, int, int]]:
    """Each rank's host, its local rank, and its local size."""
    return [(host, rank - slots.index(host), slots.count(host)) for rank, host in enumerate(slots)]


def _tf_config(cluster: Mapping[str, list[str]], task: str, index: int) -> dict[str, str]:
    config = {"cluster": cluster, "environment": "cloud", "task": {"index": index, "type": task}}
    return {"TF_CONFIG": json.dumps(config)}


def _endpoints(hosts: Sequence[Host], which: int) -> list[str]:
    names = (f"[{host.address}]" if ":" in host.address else host.address for host in hosts)
    return [f"{name}:{host.ports[which]}" for name, host in zip(names, hosts)]


@dataclass(frozen=True)
class _Mpi:
    options_key: str

    def __call__(self, cluster: Cluster) -> Launch:
        options, exported = self.options_in(cluster.settings)
        processes = [
            Process(
                host,
                {  # Open MPI counts by machine, not by logical host.
                    "OMPI_COMM_WORLD_LOCAL_RANK": str(local_rank),
                    "OMPI_COMM_WORLD_LOCAL_SIZE": str(local_size),
                    "HOROVOD_LOCAL_RANK": str(local_rank),
                    **exported,
                },
            )
            for host, local_rank, local_size in _places(
                _slots(cluster, cluster.settings.get("mpi_num_processes"))
            )
        ]
        return Launch(processes, mpi_options=options)

    def options_in(self, settings: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
        """Those for mpirun, and the variables that the others set, which need no mpirun."""
        options, exported = [], {}
        try:
            words = iter(shlex.split(settings.get(self.options_key, "")))
            for word in words:
                if word == "--NCCL_DEBUG":
                    exported["NCCL_DEBUG"] = next(words)
                elif word not in ("-x", "--x"):
                    options.append(word)
                elif "=" in (assignment := next(words)):  # A mere name is passed on anyway.
                    name, _, exported[name] = assignment.partition("=")
        except (ValueError, StopIteration) as error:
            raise BadRequest(
                f"HyperParameters.sagemaker_{self.options_key} ends too soon: "
                f"{str(error) or 'an option lacks its value'}"
            ) from None
        return options, exported


class _TorchDistributed:
    """Sets torchrun's variables. The program would cost seconds, and cut a stop's grace short."""

    def __call__(self, cluster: Cluster) -> Launch:
        slots = _slots(cluster)
        processes = []
        for rank, (host, local_rank, local_size) in enumerate(_places(slots)):
            values = {
                **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
                **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), len(slots)),
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": local_size,
                "GROUP_RANK": cluster.hosts.index(host),
                "GROUP_WORLD_SIZE": len(cluster.hosts),
                "ROLE_NAME": "default",
                "TORCHELASTIC_RUN_ID": "none",
                "TORCHELASTIC_RESTART_COUNT": 0,
                "TORCHELASTIC_MAX_RESTARTS": 0,
            }
            processes.append(Process(host, {name: str(value) for name, value in values.items()}))
        return Launch(processes)


class _ParameterServer:
    """The leader is "chief": TensorFlow 2 refuses SageMaker's "master"."""

    _SERVE = ("-c", "from ringfuse.tensorflow._strategy import serve; serve().join()")

    def __call__(self, cluster: Cluster) -> Launch:
        leader, *workers = cluster.hosts
        tasks = {
            "chief": _endpoints([leader], 0),
            "ps": _endpoints(cluster.hosts, 1),
            "worker": _endpoints(workers, 0),
        }
        no_gpus = {"CUDA_VISIBLE_DEVICES": "-1"}
        return Launch(
            [Process(leader, _tf_config(tasks, "chief", 0))],
            servers=[
                Process(host, _tf_config(tasks, "ps", i) | no_gpus, [host.python, *self._SERVE])
                for i, host in enumerate(cluster.hosts)
            ],
            followers=[
                Process(host, _tf_config(tasks, "worker", i)) for i, host in enumerate(workers)
            ],
        )


class _MultiWorkerMirrored:
    def __call__(self, cluster: Cluster) -> Launch:
        tasks = {"worker": _endpoints(cluster.hosts, 0)}
        return Launch(
            [Process(host, _tf_config(tasks, "worker", i)) for i, host in enumerate(cluster.hosts)]
        )


class _Mirrored:
    def __call__(self, cluster: Cluster) -> Launch:
        [host] = cluster.hosts
        devices = cluster.settings.get("mirrored_devices", max(1, host.gpus))
        return Launch([Process(host, {"RINGFUSE_MIRRORED_DEVICES": str(devices)})])


_DATA_PARALLEL = _Mpi("distributed_dataparallel_custom_mpi_options")
# Of those that are enabled, the first counts.
_BUILT_IN: dict[str, Strategy] = {
    "parameter_server": _ParameterServer(),
    "mpi": _Mpi("mpi_custom_mpi_options"),
    "pytorch_ddp": _DATA_PARALLEL,
    "torch_distributed": _TorchDistributed(),
    "distributed_dataparallel": _DATA_PARALLEL,
    "multi_worker_mirrored_strategy": _MultiWorkerMirrored(),
    "mirrored": _Mirrored(),
}


def _built_in(settings: Mapping[str, Any], hosts: int) -> Strategy:
    for name, strategy in _BUILT_IN.items():
        if settings.get(f"{name}_enabled") and (hosts > 1 or name != "parameter_server"):
            return strategy
    return one_on_each_host


def check_strategy(settings: Mapping[str, Any], hosts: int) -> None:
    for other in ("parameter_server", "distributed_dataparallel"):
        if settings.get("multi_worker_mirrored_strategy_enabled") and settings.get(
            f"{other}_enabled"
        ):
            raise BadRequest(
                f"sagemaker_multi_worker_mirrored_strategy_enabled and sagemaker_{other}_enabled "
                "cannot both be true"
            )
    strategy = _built_in(settings, hosts)
    if isinstance(strategy, _Mirrored) and hosts > 1:
        raise BadRequest(
            f"ResourceConfig.InstanceCount is {hosts}, but mirrored uses one host; for several, "
            "use multi_worker_mirrored_strategy"
        )
    if isinstance(strategy, _Mpi):
        strategy(Cluster([Host(str(i), "", (), 0, "") for i in range(hosts)], settings))


def choose_strategy(settings: Mapping[str, Any], hosts: int, code: Path) -> Strategy:
    """A user's own may lie in the job's `code`."""
    if (reference := settings.get("custom_strategy")) is None:
        return _built_in(settings, hosts)
    module, _, name = reference.partition(":")

    def custom(cluster: Cluster) -> Launch:
        sys.path.insert(0, str(code))
        try:
            launch = getattr(importlib.import_module(module), name)(cluster)
        except Exception as error:
            raise BadRequest(f"the strategy {reference} failed: {error!r}") from error
        finally:
            sys.path.remove(str(code))
        if not isinstance(launch, Launch) or not launch.processes:
            raise BadRequest(f"the strategy {reference} must return a Launch with some processes")
        for process in (*launch.processes, *launch.servers, *launch.followers):
            if not isinstance(process, Process) or process.host not in cluster.hosts:
                raise BadRequest(
                    f"the strategy {reference} gave {process!r}, which is no Process on one of "
                    "the cluster's hosts"
                )
            if isinstance(process.command, str):
                raise BadRequest(
                    f"the strategy {reference} gave the command {process.command!r}, which must "
                    "be a list of words"
                )
        return launch

    return custom
