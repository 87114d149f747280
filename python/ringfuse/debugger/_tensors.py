"""Reads the values of any framework's tensors, without importing a framework."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._comm.arrays import library_of
from ._format import STATISTICS

_NUMBERS = "biufc"


class _Arrays:
    """NumPy's, and whatever it can convert."""

    def plain(self, value: Any) -> Any:
        array = np.asarray(value)
        if array.dtype.name == "bfloat16":
            return array.astype(np.float32)
        if array.dtype.kind not in _NUMBERS:
            raise TypeError(f"its elements are of type {array.dtype}, and so no numbers")
        return array

    def copy(self, tensor: Any) -> NDArray[Any]:
        return np.array(tensor, order="C")

    def is_real(self, tensor: Any) -> bool:
        return bool(tensor.dtype.kind == "f")

    def is_on_host(self, tensor: Any) -> bool:
        return True

    def statistics(self, tensor: Any) -> list[float]:
        raise NotImplementedError


def local_part(tensor: Any) -> Any:
    """Of a DTensor, whose whole value would take a collective. A pending result is waited for."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.detach().to_local()
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor


class _Torch(_Arrays):
    def plain(self, value: Any) -> Any:
        value = local_part(value)
        return value if value.layout is sys.modules["torch"].strided else value.detach().to_dense()

    def copy(self, tensor: Any) -> NDArray[Any]:
        torch = sys.modules["torch"]
        dtype = torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype
        own = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        return np.asarray(own.numpy(force=True))

    def is_real(self, tensor: Any) -> bool:
        return bool(tensor.dtype.is_floating_point)

    def is_on_host(self, tensor: Any) -> bool:
        return bool(tensor.is_cpu)

    def statistics(self, tensor: Any) -> list[float]:
        torch, x = sys.modules["torch"], tensor.detach()
        x = x if x.dtype is torch.float64 else x.float()
        both = [each for v in (x, x.abs()) for each in (*v.aminmax(), v.sum(), v.var(correction=0))]
        counts = [mask.count_nonzero() for mask in (x == 0, x.isnan(), x.isinf())]
        values = [*both, x.square().sum(), x.prod(), *counts]
        return list(torch.stack([each.double() for each in values]).tolist())


class _TensorFlow(_Arrays):
    def plain(self, value: Any) -> Any:
        return sys.modules["tensorflow"].convert_to_tensor(value)

    def copy(self, tensor: Any) -> NDArray[Any]:
        return np.asarray(super().plain(tensor.numpy()), order="C")

    def is_real(self, tensor: Any) -> bool:
        return bool(tensor.dtype.is_floating)

    def is_on_host(self, tensor: Any) -> bool:
        return "CPU" in tensor.backing_device

    def statistics(self, tensor: Any) -> list[float]:
        tf = sys.modules["tensorflow"]
        x = tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)
        reductions = tf.reduce_min, tf.reduce_max, tf.reduce_sum, tf.math.reduce_variance
        both = [reduce(v) for v in (x, tf.abs(x)) for reduce in reductions]
        counts = map(tf.math.count_nonzero, (x == 0, tf.math.is_nan(x), tf.math.is_inf(x)))
        values = [*both, tf.reduce_sum(tf.square(x)), tf.reduce_prod(x), *counts]
        return list(tf.stack([tf.cast(each, tf.float64) for each in values]).numpy())


@functools.cache
def _kind_of(kind: type) -> _Arrays:
    names = {each.__module__.partition(".")[0] for each in kind.__mro__}
    return _Torch() if "torch" in names else _TensorFlow() if "tensorflow" in names else _Arrays()


def _opened(value: Any) -> tuple[_Arrays, Any]:
    if hasattr(value, "path"):  # A variable of Keras 3.
        value = value.value
    kind = _kind_of(type(value))  # type: ignore[arg-type]
    return kind, kind.plain(value)


def shape_of(value: Any) -> tuple[int, ...]:
    value = local_part(value)
    return tuple(value.shape if hasattr(value, "shape") else np.shape(value))


def copy_of(value: Any) -> NDArray[Any]:
    """Dense, on the host, and the caller's own. bfloat16 becomes float32, with no loss."""
    kind, tensor = _opened(value)
    return kind.copy(tensor)


def statistics_of(value: Any) -> bytes:
    """Complex numbers count as their magnitudes."""
    kind, tensor = _opened(value)
    if not kind.is_real(tensor) or 0 in tensor.shape:
        array = kind.copy(tensor)
        return _core.statistics(np.asarray(abs(array) if array.dtype.kind == "c" else array, float))
    if kind.is_on_host(tensor):
        return _core.statistics(library_of(tensor).export(tensor))
    return STATISTICS.pack(*kind.statistics(tensor))


def first_non_finite(value: Any) -> int | None:
    """The index of a NaN or an infinity, in row-major order."""
    kind, tensor = _opened(value)
    if not kind.is_real(tensor):
        return None
    if kind.is_on_host(tensor):
        return _core.first_non_finite(library_of(tensor).export(tensor))
    total = tensor.sum() if hasattr(tensor, "sum") else sys.modules["tensorflow"].reduce_sum(tensor)
    # One sum on the GPU clears nearly every tensor, and the rare other is looked at on the host.
    return None if np.isfinite(kind.copy(total)) else _core.first_non_finite(kind.copy(tensor))
