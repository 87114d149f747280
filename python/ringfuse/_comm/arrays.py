"""How each library's arrays cross into the core, and how results become its arrays again."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import numpy as np

from .._core import Result, check_readable, gpu_of_memory, relabel_bytes, relabel_gpu

_DLPACK_CPU = 1
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}  # By their size.
_DTYPES_OF_CORE = frozenset(
    ["bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


class HasLazySign(Exception):
    """The array's memory holds the negatives or the conjugates of its values."""


@functools.cache
def _opaque_name(dtype: object) -> str | None:
    name = str(dtype).removeprefix("torch.")
    return None if name in _DTYPES_OF_CORE else name


class Library:
    """Any library with DLPack. The subclasses know quicker ways."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def export(self, array: Any) -> Any:
        """What the core imports to read the array."""
        return array

    def export_in_place(self, array: Any) -> Any:
        """The same, to write to it too. It may raise `HasLazySign`."""
        self.check_writable(array)
        return self.export(array)

    def export_output(self, array: Any) -> Any:
        """The same, for an array from `empty_like`."""
        return self.export(array)

    def check_writable(self, array: Any) -> None:
        """Tries an assignment that changes nothing. Not every capsule says what is immutable."""
        if not hasattr(array, "__dlpack__") or not hasattr(array, "__getitem__"):
            return
        nothing = slice(0) if getattr(array, "ndim", 1) else ...
        try:
            array[nothing] = array[nothing]
        except TypeError:
            raise _immutable(array) from None

    def opaque_name(self, array: Any) -> str | None:
        """The name of its dtype, if the core lacks that but its bytes can be moved."""
        dtype = getattr(array, "dtype", None)
        can_move = isinstance(dtype, np.dtype) and not dtype.hasobject and hasattr(array, "view")
        return _opaque_name(dtype) if can_move else None

    def as_integers(self, array: Any) -> Any:
        """A view of the same bytes, with one more dimension if no integer has their size."""
        integer = _INTEGERS.get(array.dtype.itemsize)
        return array.view(integer) if integer else array[..., None].view("uint8")

    def from_integers(self, integers: Any, dtype: Any) -> Any:
        array = integers.view(dtype)
        return array if dtype.itemsize in _INTEGERS else array[..., 0]

    def empty_like(self, array: Any, rows: int | None = None) -> Any:
        """An output for `array`, or None to have the core allocate a `Result`."""
        return None

    def working_copy(self, array: Any) -> Any:
        """A copy to work on in place, if that costs less than an output of its own. Or None."""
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


def _immutable(array: Any) -> ValueError:
    return ValueError(
        f"an in-place operation cannot write to {type(array).__name__}, which its library holds "
        "immutable; use the form that returns a new array"
    )


class _NumPy(Library):
    def check_writable(self, array: Any) -> None:
        pass  # The core reads its flag.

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
            check_readable(self.export(self.without_sign(array)))
            array = array.detach().resolve_conj().resolve_neg()
        elif array._is_zerotensor():  # Autograd's zeros, which have no memory.
            array = self.module.zeros_like(array)
        # The tensor can be given other memory at any time, so the core holds the storage too.
        return *self.export_output(array), array.untyped_storage()

    def export_in_place(self, array: Any) -> Any:
        if array.is_neg() or array.is_conj():
            raise HasLazySign
        self.check_writable(array)
        return *self.export_output(array), array.untyped_storage()

    def export_output(self, array: Any) -> Any:
        try:
            return self._to_dlpack(array), self._current_stream
        except (RuntimeError, BufferError):
            if name := _opaque_name(array.dtype):
                raise ValueError(f"unsupported dtype {name}") from None
            if array.layout is self.module.strided:
                raise
        raise ValueError(f"the tensor's layout is {array.layout}; call to_dense() on it first")

    def check_writable(self, array: Any) -> None:
        if array._is_zerotensor():
            raise _immutable(array)

    def without_sign(self, array: Any) -> Any:
        """A view of what lies in its memory."""
        plain = array.data.conj() if array.is_conj() else array.data
        return plain._neg_view() if plain.is_neg() else plain

    def restore_sign(self, array: Any) -> None:
        """After values were written to `without_sign(array)`: makes them the array's own."""
        plain = self.without_sign(array)
        with self.module.inference_mode(array.is_inference()):
            if array.is_conj():
                plain.conj_physical_()
            if array.is_neg():
                plain.neg_()

    def opaque_name(self, array: Any) -> str | None:
        name = _opaque_name(array.dtype)
        return None if name is None or array.is_quantized else name  # Those have a scale too.

    def as_integers(self, array: Any) -> Any:
        return array.detach().view(getattr(self.module, _INTEGERS[array.element_size()]))

    def from_integers(self, integers: Any, dtype: Any) -> Any:
        return integers.view(dtype)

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

    def export_output(self, array: Any) -> Any:
        if array.dtype is not self.module.bool or array.layout is not self.module.strided:
            return super().export_output(array)
        exported = super().export_output(array.view(self.module.uint8))
        relabel_bytes(exported[0], True)
        return exported

    def _view(self, result: Result, like: Any) -> Any:
        if like.dtype is not self.module.bool:
            return super()._view(result, like)
        relabel_bytes(capsule := result.__dlpack__(), False)
        return self.module.from_dlpack(capsule).view(like.dtype)


class _CuPy(Library):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._current_stream = lambda gpu: module.cuda.get_current_stream(gpu).ptr

    def export(self, array: Any) -> Any:
        return array.__dlpack__(stream=-1), self._current_stream  # The core orders the streams.

    def check_writable(self, array: Any) -> None:
        pass

    def empty_like(self, array: Any, rows: int | None = None) -> Any:
        with array.device:
            shape = array.shape if rows is None else (rows, *array.shape[1:])
            return self.module.empty(shape, array.dtype)

    def adopt(self, result: Result, like: Any) -> Any:
        with like.device:
            return self.module.from_dlpack(result).copy()


class _TensorFlow(Library):
    """TensorFlow shows no stream. Instead `to_dlpack` waits until the tensor's GPU is idle.

    It numbers only the GPUs that the script has left visible, and puts those numbers in capsules.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._dlpack = module.experimental.dlpack
        self._gpus: dict[str, int] = {}  # CUDA's number for each of its devices.

    def is_on_gpu(self, array: Any) -> bool:
        return "CPU" not in array.backing_device

    def _gpu_of(self, device: str) -> int:
        if device not in self._gpus:
            with self.module.device(device):  # The tensor at hand may have no memory to ask about.
                probe = self.module.raw_ops.Empty(shape=[1], dtype=self.module.float32)
            self._gpus[device] = gpu_of_memory(self._dlpack.to_dlpack(probe))
        return self._gpus[device]

    def export(self, array: Any) -> Any:
        if array.dtype.name not in _DTYPES_OF_CORE:  # It could end the process.
            raise ValueError(f"unsupported dtype {array.dtype.name}")
        capsule = self._dlpack.to_dlpack(array)
        if self.is_on_gpu(array):
            relabel_gpu(capsule, self._gpu_of(array.backing_device))
        return capsule

    def check_writable(self, array: Any) -> None:
        raise _immutable(array)

    def opaque_name(self, array: Any) -> str | None:
        dtype = array.dtype
        return _opaque_name(dtype.name) if dtype.size else None  # A string has no size.

    # `tf.bitcast` lacks some of these types, so they go through NumPy.
    def as_integers(self, array: Any) -> Any:
        return self.module.constant(array.numpy().view(_INTEGERS[array.dtype.size]))

    def from_integers(self, integers: Any, dtype: Any) -> Any:
        if dtype.is_quantized:
            return self.module.bitcast(integers, dtype)
        return self.module.constant(integers.numpy().view(dtype.as_numpy_dtype))

    def empty_like(self, array: Any, rows: int | None = None) -> Any:
        if rows is None or not (self.is_on_gpu(array) and array.dtype.is_floating):
            return None
        with self.module.device(array.backing_device):
            return self.module.raw_ops.Empty(shape=(rows, *array.shape[1:]), dtype=array.dtype)

    def working_copy(self, array: Any) -> Any:
        """An output of its own would be a second wait for the GPU."""
        return self._copy(array) if self.is_on_gpu(array) and array.dtype.is_floating else None

    def _copy(self, array: Any) -> Any:
        with self.module.device(array.backing_device):
            return self.module.raw_ops.DeepCopy(x=array)

    def adopt(self, result: Result, like: Any) -> Any:
        capsule = result.__dlpack__()
        if result.__dlpack_device__()[0] == _DLPACK_CPU:
            return self._dlpack.from_dlpack(capsule)
        relabel_gpu(capsule, self.module.DeviceSpec.from_string(like.backing_device).device_index)
        # TensorFlow lets go of a tensor that its stream has yet to read, so it gets its own.
        tensor = self._dlpack.from_dlpack(capsule)
        copy = self._copy(tensor)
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
