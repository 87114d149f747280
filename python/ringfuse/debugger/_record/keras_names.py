"""The names and collections of Keras's and TensorFlow's variables."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from .._selection import Label


def variable_name(variable: Any) -> str:
    return str(getattr(variable, "path", None) or getattr(variable, "name", "tensor"))


def gradient_name(variable: Any) -> str:
    return f"gradients/{variable_name(variable).removesuffix(':0')}Grad"


def weight_label(name: str, is_trained: bool = True) -> Label:
    home = "biases" if "bias" in name.rpartition("/")[2] else "weights"
    return Label(name, (home,), "" if is_trained else "frozen")


def distinct(names: Iterable[str]) -> Iterator[str]:
    """Variables may share a name."""
    counts = collections.Counter[str]()
    for name in names:
        counts[name] += 1
        yield name if counts[name] == 1 else f"{name}_{counts[name] - 1}"


def weights_of(model: Any) -> list[tuple[Label, Any]]:
    """Each is named after the innermost layer that has it."""
    owners: dict[int, str] = {}

    def visit(layer: Any) -> None:
        for inner in getattr(layer, "layers", ()):
            visit(inner)
        if getattr(layer, "built", True):
            for variable in layer.weights:
                owners.setdefault(id(variable), layer.name)

    visit(model)
    variables = model.weights if model.built else []
    trained = set(map(id, model.trainable_weights)) if variables else set()
    names = distinct(f"{owners[id(each)]}/weights/{variable_name(each)}" for each in variables)
    return [(weight_label(name, id(each) in trained), each) for name, each in zip(names, variables)]
