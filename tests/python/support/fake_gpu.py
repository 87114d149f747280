"""NumPy arrays that say they are on a GPU, as the double's are: an array library in miniature."""

import contextlib
import ctypes
import types

import numpy as np

int32 = np.int32
streams_asked_for = []
cuda = types.SimpleNamespace(
    get_current_stream=lambda gpu: streams_asked_for.append(gpu) or types.SimpleNamespace(ptr=0)
)

_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _moved(capsule, device):
    (ctypes.c_int32 * 2).from_address(_contents(capsule, b"dltensor") + 8)[:] = device
    return capsule


class Array:
    device = contextlib.nullcontext()

    def __init__(self, values, gpu=0):
        self.values, self.gpu, self.streams = np.asarray(values), gpu, []
        self.shape, self.dtype, self.ndim = self.values.shape, self.values.dtype, self.values.ndim

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, stream):
        self.streams.append(stream)
        return _moved(self.values.__dlpack__(), self.__dlpack_device__())

    def copy(self):
        return type(self)(self.values.copy())


def from_dlpack(result):
    assert result.__dlpack_device__() == (2, 0)
    on_host = types.SimpleNamespace(__dlpack__=lambda **_: _moved(result.__dlpack__(), (1, 0)))
    return Array(np.from_dlpack(on_host))


def asarray(values, dtype=None, copy=False):
    return values.copy() if copy else Array(np.asarray(values, dtype))


def empty(shape, dtype):
    return Array(np.empty(shape, dtype))
