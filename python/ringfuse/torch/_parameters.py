"""An optimizer's parameters, and their names."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer


def list_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def shape_of(parameter: Tensor) -> list[int] | None:
    return None if is_lazy(parameter) else list(parameter.shape)


def name_parameters(optimizer: Optimizer, given: dict[Tensor, str]) -> dict[Tensor, str]:
    return {
        parameter: given.get(parameter, f"allreduce.noname.{number}.{index}")
        for number, group in enumerate(optimizer.param_groups)
        for index, parameter in enumerate(group["params"])
    }


def given_names(named_parameters: Iterable[Any], parameters: list[Tensor]) -> dict[Tensor, str]:
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must be a sequence of tuples (name, parameter), such as "
            "model.named_parameters() gives"
        )
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [str(name) for name, count in counts.items() if count > 1]:
        raise ValueError(f"names in named_parameters must be unique: {', '.join(repeated)}")
    names = {parameter: str(name) for name, parameter in pairs}
    if unnamed := [shape_of(parameter) for parameter in parameters if parameter not in names]:
        raise ValueError(
            f"named_parameters lacks {len(unnamed)} of the optimizer's parameters; the first that "
            f"is not named has the shape {unnamed[0]}"
        )
    return names
