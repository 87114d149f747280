"""The derivatives of Min, Max and Product over the ranks, with respect to this rank's input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import torch
from torch import Tensor

from ringfuse import ProcessSet, Product, Sum

from .._adapter.gradients import extreme_of_inputs


def through_reduction(
    grouped_allreduce: Callable[..., list[Tensor]],
    totals: Sequence[Tensor],
    inputs: Sequence[Tensor],
    name: str | None,
    op: int,
    prescale: float,
    process_set: ProcessSet,
) -> list[Tensor]:
    """The inputs' gradients, given those of `op(prescale * input)` summed over the ranks."""

    def reduce(tensors: list[Tensor], part: str, op: int, prescale: float = 1) -> list[Tensor]:
        own_name = name and f"{name}.{part}"
        return grouped_allreduce(
            tensors, name=own_name, op=op, prescale_factor=prescale, process_set=process_set
        )

    if op == Product:
        # Row r leaves out rank r. Dividing the product by the input would fail at a zero.
        rank, ranks = process_set.rank() or 0, process_set.size() or 1
        rows = [
            torch.stack([torch.ones_like(each) if row == rank else each for row in range(ranks)])
            for each in inputs
        ]
        others = reduce(rows, "others", Product, prescale)
        return [total * product[rank] for total, product in zip(totals, others)]
    values = [each.detach() for each in inputs]
    extremes = reduce(values, "extreme", extreme_of_inputs(op, prescale))
    wins = [(value == extreme).int() for value, extreme in zip(values, extremes)]
    # Ranks that tie share the gradient, as in `torch.amax`.
    ties = reduce(wins, "ties", Sum)
    return [total * prescale * won / tied for total, won, tied in zip(totals, wins, ties)]
