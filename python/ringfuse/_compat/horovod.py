"""Semi-private helpers of Horovod's that other libraries import. Only the aliases use them."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Callable, TypeVar

from packaging.version import Version

from .._base.environment import LAUNCHERS_VARIABLES
from .._comm import features
from .._comm.process_sets import ids_and_ranks

_Item = TypeVar("_Item")

basics = types.SimpleNamespace(_get_process_set_ids_and_ranks=ids_and_ranks)


class HorovodVersionMismatchError(ImportError):
    """Nothing raises it, since nothing is compiled against a framework."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(
            f"built for {name} {installed_version}, but {version} is in use", name=name
        )
        self.version, self.installed_version = version, installed_version


@contextlib.contextmanager
def env(**variables: str | None) -> Iterator[None]:
    """Sets the environment variables that are not None, and afterwards restores them."""
    given = {name: value for name, value in variables.items() if value is not None}
    before = {name: os.environ[name] for name in given if name in os.environ}
    try:
        os.environ.update(given)
        yield
    finally:
        for name in given:
            os.environ.pop(name, None)
        os.environ.update(before)


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether Ringfuse has an adapter for this framework, and the framework is installed."""
    if not (Path(__file__).parent / "aliases/horovod" / ext_base_name).is_dir():
        return False
    try:
        importlib.import_module(f"ringfuse.{ext_base_name}")
    except ImportError:
        return False
    return True


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether this framework can use a GPU."""
    if ext_base_name not in ("tensorflow", "torch") or not extension_available(ext_base_name):
        return False
    framework = importlib.import_module(ext_base_name)
    if ext_base_name == "torch":
        return bool(framework.cuda.is_available())
    return bool(framework.config.list_physical_devices("GPU"))


def _taking_verbose(feature: Callable[[], int]) -> Callable[..., int]:
    return lambda verbose=False: feature()


mpi_built = _taking_verbose(features.mpi_built)
gloo_built = _taking_verbose(features.gloo_built)
nccl_built = _taking_verbose(features.nccl_built)
ddl_built = _taking_verbose(features.ddl_built)
ccl_built = _taking_verbose(features.ccl_built)


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    if not isinstance(ver, str) or not isinstance(target, str) or target.count(".") != 2:
        raise ValueError(f"expected a version and a major.minor.patch, not {ver!r} and {target!r}")
    return Version(ver) >= Version(target)


def split_list(l: Sequence[_Item], n: int) -> list[Sequence[_Item]]:  # noqa: E741
    """`n` consecutive parts that differ in length by at most 1, the longer ones first."""
    parts, rest = [], l
    for remaining in range(n, 0, -1):
        length = -(-len(rest) // remaining)
        parts.append(rest[:length])
        rest = rest[length:]
    return parts


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and bin(num_rank).count("1") == 1


def is_iterable(x: Any) -> bool:
    with contextlib.suppress(TypeError):
        return iter(x) is not None
    return False


def in_thread(
    target: Callable[..., object],
    args: tuple[Any, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """Starts `target(*args)` in a thread, which if `silent` reports no exception."""
    if not isinstance(args, tuple):
        raise ValueError(f"args must be a tuple, not {type(args).__name__}")

    def run() -> None:
        with contextlib.suppress(*([BaseException] if silent else [])):
            target(*args)

    thread = threading.Thread(target=run, name=name, daemon=daemon)
    thread.start()
    return thread


def get_env_rank_and_size() -> tuple[int, int]:
    """What the launcher says, before `init`."""
    for rank, size, _ in LAUNCHERS_VARIABLES[:3]:
        if bool(os.environ.get(rank)) != bool(os.environ.get(size)):
            raise RuntimeError(f"only one of {rank} and {size} is set")
        if os.environ.get(rank):
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1
