"""Horovod's settings: each one's flag, its place in the YAML file, and its variable."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import yaml

from .._base.documents import UniqueKeys, refuse_repeats
from .._base.spelling import misspelling_of

_LARGEST_CONFIG = 1 << 16
_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")


# Each of these turns what the user wrote into a variable's value, or says what it must be.
def _number(text: str, most: float = math.inf, what: str = "a number, 0 or more") -> str:
    if (
        not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", text, re.ASCII)
        or float(text) > most
    ):
        raise ValueError(what)
    return text


def _fraction(text: str) -> str:
    return _number(text, 1, "a number from 0 to 1")


def _whole(text: str) -> str:
    if not re.fullmatch(r"\d{1,18}(\.0*)?", text, re.ASCII):
        raise ValueError("a whole number, 0 or more")
    return str(int(text.partition(".")[0]))


def _mebibytes(text: str) -> str:
    return str(round(float(_number(text, 2**40)) * 2**20))


def _cores(text: str) -> str:
    return ",".join(_whole(core.strip()) for core in text.split(","))


def _level(text: str) -> str:
    if text.upper() not in _LEVELS:
        raise ValueError("one of " + ", ".join(_LEVELS))
    return text.upper()


def _switch(text: str) -> str:
    for value, words in (("1", "true yes on 1"), ("0", "false no off 0")):
        if text.lower() in words.split():
            return value
    raise ValueError("true or false")


def _inverse_switch(text: str) -> str:
    return "0" if _switch(text) == "1" else "1"


def _controller(text: str) -> str:
    if text.lower() not in ("mpi", "gloo"):
        raise ValueError("mpi or gloo")
    return text.lower()


class Setting(NamedTuple):
    variable: str  # After HOROVOD_.
    key: str
    convert: Callable[[str], str]
    flag: str
    opposite: str = ""  # A switch's flag for false.


def _valued(variable: str, key: str, convert: Callable[[str], str], prefix: str = "") -> Setting:
    return Setting(variable, key, convert, f"--{prefix}{key.partition('.')[2]}".replace("_", "-"))


def _switched(
    variable: str, key: str, name: str, convert: Callable[[str], str] = _switch
) -> Setting:
    return Setting(variable, key, convert, f"--{name}", f"--no-{name}")


# fmt: off
SETTINGS = (
    Setting("CONTROLLER", "controller", _controller, ""),
    _valued("FUSION_THRESHOLD", "params.fusion_threshold_mb", _mebibytes),
    _valued("CYCLE_TIME", "params.cycle_time_ms", _number),
    _valued("CACHE_CAPACITY", "params.cache_capacity", _whole),
    _switched("HIERARCHICAL_ALLREDUCE", "params.hierarchical_allreduce", "hierarchical-allreduce"),
    _switched("HIERARCHICAL_ALLGATHER", "params.hierarchical_allgather", "hierarchical-allgather"),
    _switched("TORUS_ALLREDUCE", "params.torus_allreduce", "torus-allreduce"),
    _switched("AUTOTUNE", "autotune.enabled", "autotune"),
    _valued("AUTOTUNE_LOG", "autotune.log_file", str, "autotune-"),
    _valued("AUTOTUNE_WARMUP_SAMPLES", "autotune.warmup_samples", _whole, "autotune-"),
    _valued("AUTOTUNE_STEPS_PER_SAMPLE", "autotune.steps_per_sample", _whole, "autotune-"),
    _valued("AUTOTUNE_BAYES_OPT_MAX_SAMPLES", "autotune.bayes_opt_max_samples", _whole,
            "autotune-"),
    _valued("AUTOTUNE_GAUSSIAN_PROCESS_NOISE", "autotune.gaussian_process_noise", _fraction,
            "autotune-"),
    _valued("TIMELINE", "timeline.filename", str, "timeline-"),
    _switched("TIMELINE_MARK_CYCLES", "timeline.mark_cycles", "timeline-mark-cycles"),
    _switched("STALL_CHECK_DISABLE", "stall_check.enabled", "stall-check", _inverse_switch),
    _valued("STALL_CHECK_TIME_SECONDS", "stall_check.warning_time_seconds", _whole, "stall-check-"),
    _valued("STALL_SHUTDOWN_TIME_SECONDS", "stall_check.shutdown_time_seconds", _whole,
            "stall-check-"),
    _switched("MPI_THREADS_DISABLE", "library_options.mpi_threads_disable", "mpi-threads-disable"),
    _valued("NUM_NCCL_STREAMS", "library_options.num_nccl_streams", _whole),
    _valued("THREAD_AFFINITY", "library_options.thread_affinity", _cores),
    _valued("GLOO_TIMEOUT_SECONDS", "library_options.gloo_timeout_seconds", _whole),
    _valued("LOG_LEVEL", "logging.level", _level, "log-"),
    Setting("LOG_HIDE_TIME", "logging.with_timestamp", _inverse_switch, "--log-with-timestamp",
            "--log-without-timestamp"),
    _switched("LOG_HIDE_TIME", "logging.hide_timestamp", "log-hide-timestamp"),
)
# fmt: on

# Of the flags that have an effect, by their variables.
MEANINGS = {
    "FUSION_THRESHOLD": "the most MiB in one fused transfer (128); 0 turns fusion off",
    "AUTOTUNE": "measure the machine at the first operation, and choose algorithms by that",
    "TIMELINE": "write a Chrome trace of all ranks to this file",
    "TIMELINE_MARK_CYCLES": "mark each round of agreement in the timeline",
    "STALL_CHECK_DISABLE": "warn of operations that wait for missing ranks: the default",
    "STALL_CHECK_TIME_SECONDS": "the wait before that warning (60)",
    "STALL_SHUTDOWN_TIME_SECONDS": "the wait that ends the job (never)",
    "MPI_THREADS_DISABLE": "ask MPI for MPI_THREAD_SERIALIZED only",
    "LOG_LEVEL": "trace, debug, info, warning (the default), error or fatal",
}


def value_of(setting: Setting, text: str, where: str) -> str:
    try:
        return setting.convert(text.strip())
    except ValueError as error:
        raise ValueError(f"{where} is {text[:80]!r}, but it must be {error}") from None


def read_config(path: str) -> dict[str, str]:
    """The variables that a YAML file sets, without their prefix."""
    by_key = {setting.key: setting for setting in SETTINGS}
    variables: dict[str, str] = {}
    for key, value in _entries(path):
        if value in ("", "~", "null", "Null", "NULL"):
            continue
        if key not in by_key:  # Horovod ignores it, so its files may hold other tools' keys.
            if meant := misspelling_of(key, by_key):
                raise ValueError(f"{path} has no setting {key!r}; the nearest is {meant}")
            sys.stderr.write(f"ringfuse: warning: {path}: ignoring the unknown setting {key!r}\n")
        elif isinstance(value, str):
            variable, text = by_key[key].variable, value_of(by_key[key], value, f"{path}: {key}")
            if variables.setdefault(variable, text) != text:
                raise ValueError(f"{path}: {key} contradicts an earlier key for {variable}")
        else:
            raise ValueError(f"{path}: {key} must be a single value")
    return variables


class _Loader(UniqueKeys, yaml.BaseLoader):
    """It leaves every value as text: a file named 010 is not the number 8."""


def _entries(path: str) -> list[tuple[str, Any]]:
    with open(path, "rb") as file:
        content = file.read(_LARGEST_CONFIG + 1)
    if len(content) > _LARGEST_CONFIG:
        raise ValueError(f"{path} is larger than 64 KiB, so it is no configuration file")
    try:
        document = yaml.load(content, _Loader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold sections such as 'params:' and 'timeline:'")
    entries = []
    for section, body in document.items():
        named = {f".{key}": v for key, v in body.items()} if isinstance(body, dict) else {"": body}
        entries += [((section + key).lower().replace("-", "_"), v) for key, v in named.items()]
    try:
        refuse_repeats(key for key, _ in entries)  # In another letter case, say.
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return entries
