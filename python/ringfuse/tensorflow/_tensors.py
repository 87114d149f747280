"""Small facts about tensors and variables."""

from __future__ import annotations

import re
from typing import Any

import tensorflow as tf


def underlying(variable: Any) -> Any:
    """The `tf.Variable` inside a variable of Keras 3. Anything else is returned as it is."""
    return variable.value if hasattr(variable, "path") else variable


def is_variable(value: object) -> bool:
    return isinstance(underlying(value), tf.Variable)


def label_of(source: Any) -> str:
    """Its layer and its name, without Keras's numbers, which drift if a rank builds more models."""
    path = getattr(source, "path", None) or getattr(source, "name", "")
    return re.sub(r"_\d+", "", "/".join(path.split("/")[-2:]))


def bytes_of(tensor: Any) -> int:
    """0 if the shape is not known."""
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


def device_of(tensor: Any) -> str:
    """Where an eager tensor lies. A graph brings an operation's tensors together itself."""
    return str(getattr(tensor, "backing_device", ""))


def placed(tensors: list[Any], device: str) -> list[Any]:
    """Eager tensors go to `device`, if there is one, by a copy."""
    if not device:
        return tensors
    with tf.device(device):
        return [tf.identity(tensor) for tensor in tensors]
