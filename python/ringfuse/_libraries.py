"""How each library's arrays cross into the core, and how results become its arrays again."""

from __future__ import annotations

import ctypes
import sys
from typing import Any, Callable

import numpy as np

from ._core import Result

_DLPACK_CPU = 1


class Library:
    """Any library with DLPack. The subclasses know quicker ways."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def export(self, array: Any) -> Any:
        """What the core imports without a copy."""
        return array

    def empty_like(self, array: Any, rows: int | None = None) -> Any:
        """An output for `array`, or None to have the core allocate a `Result`."""
        return None

    def adopt(self, result: Result, like: Any) -> Any:
        array = self.module.from_dlpack(result)
        if result.__dlpack_device__()[0] == _DLPACK_CPU:
            return array
        # A library may let go of memory that work on its own stream has yet to read, as JAX does.
        copy = self.module.asarray(array, copy=True)
        return getattr(copy, "block_until_ready", lambda: copy)()

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.astype(dtype)

    def counts(self, values: list[int], like: Any) -> Any:
        """An int32 array, on the device of `like` if that is an array of this library."""
        return self.module.asarray(values, dtype=self.module.int32)


class _NumPy(Library):
    def adopt(self, result: Result, like: Any) -> Any:
        return result.numpy(like.dtype)


class _Torch(Library):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._to_dlpack = module.utils.dlpack.to_dlpack  # 20 times as quick as `__dlpack__`.
        # What `torch.cuda.current_stream(gpu).cuda_stream` gives, without making an object.
        self._current_stream = getattr(module._C, "_cuda_getCurrentRawStream", None)

    def export(self, array: Any) -> Any:
        if array.is_neg() or array.is_conj():  # DLPack would lose the sign.
            raise ValueError(
                "the tensor is a negated or conjugated view; "
                "call resolve_neg() or resolve_conj() on it first"
            )
        try:
            return self._to_dlpack(array), self._current_stream
        except (RuntimeError, BufferError):
            if array.layout is self.module.strided:
                raise
        raise ValueError(f"the tensor's layout is {array.layout}; call to_dense() on it first")

    def adopt(self, result: Result, like: Any) -> Any:
        # In torch's own memory it can be used on any stream, as `record_stream` allows.
        tensor = self._view(result, like)
        return tensor.clone() if tensor.is_cuda else tensor

    def _view(self, result: Result, like: Any) -> Any:
        return self.module.from_dlpack(result.__dlpack__())

    def empty_like(self, array: Any, rows: int | None = None) -> Any:
        if rows is None:
            return self.module.empty_like(array)
        return array.new_empty((rows, *array.shape[1:]))

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.to(dtype)

    def counts(self, values: list[int], like: Any) -> Any:
        device = like.device if isinstance(like, self.module.Tensor) else "cpu"
        return self.module.tensor(values, dtype=self.module.int32, device=device)


class _TorchWithoutBool(_Torch):
    """torch 2.1 lets no bool through DLPack, so its bytes cross in a capsule that is relabelled."""

    _UINT, _BOOL = 1, 6
    _CODE_OFFSET = 20  # Of `dtype.code` in a DLTensor, after the data, the device and `ndim`.
    _address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def _relabel(self, capsule: Any, code: int) -> Any:
        address = self._address(capsule, b"dltensor") + self._CODE_OFFSET
        ctypes.c_uint8.from_address(address).value = code
        return capsule

    def export(self, array: Any) -> Any:
        if array.dtype is not self.module.bool or array.layout is not self.module.strided:
            return super().export(array)
        exported = super().export(array.view(self.module.uint8))
        self._relabel(exported[0], self._BOOL)
        return exported

    def _view(self, result: Result, like: Any) -> Any:
        if like.dtype is not self.module.bool:
            return super()._view(result, like)
        capsule = self._relabel(result.__dlpack__(), self._UINT)
        return self.module.from_dlpack(capsule).view(like.dtype)


class _CuPy(Library):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._current_stream = lambda gpu: module.cuda.get_current_stream(gpu).ptr

    def export(self, array: Any) -> Any:
        return array.__dlpack__(stream=-1), self._current_stream  # The core orders the streams.

    def empty_like(self, array: Any, rows: int | None = None) -> Any:
        with array.device:
            shape = array.shape if rows is None else (rows, *array.shape[1:])
            return self.module.empty(shape, array.dtype)

    def adopt(self, result: Result, like: Any) -> Any:
        with like.device:
            return self.module.from_dlpack(result).copy()


class _TensorFlow(Library):
    """TensorFlow shows no stream. Instead `to_dlpack` waits until the tensor's GPU is idle."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._dlpack = module.experimental.dlpack

    def export(self, array: Any) -> Any:
        if not (array.dtype.is_numeric or array.dtype.is_bool):  # It would end the process.
            raise ValueError(f"unsupported dtype {array.dtype.name}")
        return self._dlpack.to_dlpack(array)

    def empty_like(self, array: Any, rows: int | None = None) -> Any:
        device = array.backing_device
        if "CPU" in device or not array.dtype.is_floating:
            return None
        with self.module.device(device):
            shape = array.shape if rows is None else (rows, *array.shape[1:])
            return self.module.raw_ops.Empty(shape=shape, dtype=array.dtype)

    def adopt(self, result: Result, like: Any) -> Any:
        tensor = self._dlpack.from_dlpack(result.__dlpack__())
        if result.__dlpack_device__()[0] == _DLPACK_CPU:
            return tensor
        # TensorFlow lets go of a tensor that its stream has yet to read, so it gets its own.
        with self.module.device(tensor.device):
            copy = self.module.raw_ops.DeepCopy(x=tensor)
        self._dlpack.to_dlpack(copy)
        return copy

    def cast(self, array: Any, dtype: Any) -> Any:
        return self.module.cast(array, dtype)

    def counts(self, values: list[int], like: Any) -> Any:
        return self.module.constant(values, self.module.int32)


def _torch(module: Any) -> Library:
    return (_TorchWithoutBool if module.__version__ < "2.2" else _Torch)(module)


_BY_MODULE: dict[str, Callable[[Any], Library]] = {
    "cupy": _CuPy,
    "numpy": _NumPy,
    "tensorflow": _TensorFlow,
    "torch": _torch,
}
_by_type: dict[type, Library] = {}


def library_of(array: Any) -> Library:
    kind = type(array)
    library = _by_type.get(kind)
    if library is None:
        library = _by_type[kind] = _find_library(array)
    return library


def _find_library(array: Any) -> Library:
    names = [kind.__module__.partition(".")[0] for kind in type(array).__mro__]
    for name in names:
        if name in _BY_MODULE:
            return _BY_MODULE[name](sys.modules[name])
    if hasattr(array, "__array_namespace__"):
        return Library(array.__array_namespace__())
    modules = (sys.modules.get(name) for name in names)
    return Library(next((module for module in modules if hasattr(module, "from_dlpack")), np))


def as_array(value: Any) -> Any:
    """Lets numbers and lists stand for NumPy arrays, where nothing is written in place."""
    if isinstance(value, (int, float, complex, list, tuple, np.generic)):
        return np.asarray(value)
    return value
