"""What to save, when, and in which form."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._base.spelling import nearest
from .._base.values import as_list, checked_patterns, whole_number
from .._rules.modes import modes

OPERATIONS = ("min", "max", "mean", "std", "variance", "sum", "prod")
NORMS = ("l1", "l2")
SCHEDULE_KEYS = ("save_interval", "start_step", "end_step", "save_steps")
_DEFAULT_INTERVAL = 500


class CollectionKeys:
    """The names of the built-in collections."""

    DEFAULT = "default"
    ALL = "all"
    WEIGHTS = "weights"
    BIASES = "biases"
    GRADIENTS = "gradients"
    LOSSES = "losses"
    METRICS = "metrics"
    SM_METRICS = "sm_metrics"
    SCALARS = "scalars"
    INPUTS = "inputs"
    OUTPUTS = "outputs"
    LAYERS = "layers"
    OPTIMIZER_VARIABLES = "optimizer_variables"


SCALAR_COLLECTIONS = ("losses", "metrics", "sm_metrics", "scalars")


def checked_mode(mode: object) -> modes:
    if not isinstance(mode, modes):
        raise ValueError(f"the mode is {mode!r}; give modes.TRAIN, EVAL, PREDICT or GLOBAL")
    return mode


class SaveConfigMode:
    """The steps to save in one mode. What is left out comes from the wider setting."""

    def __init__(
        self,
        save_interval: int | None = None,
        start_step: int | None = None,
        end_step: int | None = None,
        save_steps: Iterable[int] | None = None,
    ) -> None:
        def number(name: str, given: Any, least: int) -> int | None:
            return None if given is None else whole_number(name, given, least)

        self.save_interval = number("save_interval", save_interval, 1)
        self.start_step = number("start_step", start_step, 0)
        self.end_step = number("end_step", end_step, 0)
        self.save_steps = [whole_number("save_steps", s, 0) for s in as_list(save_steps)] or None


class SaveConfig(SaveConfigMode):
    """The steps to save in every mode, and what differs in some."""

    def __init__(
        self,
        mode_save_configs: Mapping[modes, SaveConfigMode] | None = None,
        save_interval: int | None = None,
        start_step: int | None = None,
        end_step: int | None = None,
        save_steps: Iterable[int] | None = None,
    ) -> None:
        super().__init__(save_interval, start_step, end_step, save_steps)
        given = mode_save_configs or {}
        if not isinstance(given, Mapping) or not all(
            isinstance(each, SaveConfigMode) for each in given.values()
        ):
            raise ValueError(f"{given!r} is no SaveConfig, nor a dict of SaveConfigMode by mode")
        self.mode_save_configs = {checked_mode(mode): each for mode, each in given.items()}


def as_save_config(given: Any) -> SaveConfig:
    return given if isinstance(given, SaveConfig) else SaveConfig(given)


def schedule(mode: modes, *configs: SaveConfig) -> Callable[[int], bool]:
    """Whether a step is saved. For each key, the first config that sets it wins."""
    layers = [each for c in configs for each in (c.mode_save_configs.get(mode), c) if each]

    def setting(key: str, default: Any) -> Any:
        return next((v for each in layers if (v := getattr(each, key)) is not None), default)

    interval, steps = setting("save_interval", _DEFAULT_INTERVAL), set(setting("save_steps", ()))
    start, end = setting("start_step", 0), setting("end_step", float("inf"))
    return lambda step: (step % interval == 0 and start <= step < end) or step in steps


def checked_reduction(name: str, allowed: Iterable[str] = (*OPERATIONS, *NORMS)) -> str:
    if name not in allowed:
        raise ValueError(f"{name!r} is none of {', '.join(allowed)}{nearest(name, allowed)}")
    return name


class ReductionConfig:
    """Saves numbers about a tensor in place of the tensor, or beside it."""

    def __init__(
        self,
        reductions: Iterable[str] | None = None,
        abs_reductions: Iterable[str] | None = None,
        norms: Iterable[str] | None = None,
        abs_norms: Iterable[str] | None = None,
        save_raw_tensor: bool = False,
        save_shape: bool = False,
    ) -> None:
        self.reductions = [checked_reduction(r, OPERATIONS) for r in as_list(reductions)]
        self.abs_reductions = [checked_reduction(r, OPERATIONS) for r in as_list(abs_reductions)]
        self.norms = [checked_reduction(norm, NORMS) for norm in as_list(norms)]
        self.abs_norms = [checked_reduction(norm, NORMS) for norm in as_list(abs_norms)]
        self.save_raw_tensor, self.save_shape = save_raw_tensor, save_shape


def reduction_names(config: ReductionConfig) -> list[str]:
    of_magnitudes = [f"abs_{name}" for name in config.abs_reductions + config.abs_norms]
    return config.reductions + config.norms + of_magnitudes


class Collection:
    """A group of tensors with one schedule and one form."""

    def __init__(self, name: str, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self.name = name
        self.include_regex: list[str] = []
        self.tensor_names: set[str] = set()
        self.save_config = SaveConfig()
        self.reduction_config: ReductionConfig | None = None
        self.save_histogram = True

    def include(self, regex: str | Iterable[str]) -> None:
        """Adds the tensors that have a match anywhere in their name or role."""
        self.include_regex = [*self.include_regex, *checked_patterns(regex)]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "reduction_config" and not isinstance(value, (ReductionConfig, type(None))):
            raise ValueError(f"reduction_config must be a ReductionConfig, not {value!r}")
        super().__setattr__(name, as_save_config(value) if name == "save_config" else value)
        self._on_change()

    def __repr__(self) -> str:
        return f"<collection {self.name} of {len(self.tensor_names)} tensors>"
