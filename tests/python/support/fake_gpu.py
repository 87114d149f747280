"""NumPy arrays that say they are on a GPU, as the double's are: an array library in miniature."""

import contextlib
import ctypes
import sys
import types
from unittest import mock

import numpy as np

from ringfuse._base.modules import CUDA_MODULE

int32 = np.int32
streams_asked_for = []
cuda = types.SimpleNamespace(
    get_current_stream=lambda gpu: streams_asked_for.append(gpu) or types.SimpleNamespace(ptr=0)
)

pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _device_field(capsule):
    return (ctypes.c_int32 * 2).from_address(pointer_in(capsule, b"dltensor") + 8)


def device_in(capsule):
    return tuple(_device_field(capsule))


def moved(capsule, device):
    _device_field(capsule)[:] = device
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
        return moved(self.values.__dlpack__(), self.__dlpack_device__())

    def copy(self):
        return type(self)(self.values.copy())


def from_dlpack(result):
    assert result.__dlpack_device__() == (2, 0)
    on_host = types.SimpleNamespace(__dlpack__=lambda **_: moved(result.__dlpack__(), (1, 0)))
    return Array(np.from_dlpack(on_host))


def asarray(values, dtype=None, copy=False):
    return values.copy() if copy else Array(np.asarray(values, dtype))


def empty(shape, dtype):
    return Array(np.empty(shape, dtype))


class _CuPyArray(Array):
    __module__ = "cupy"


def like_cupy(values):
    """An array whose library tells its stream, so that a wait does not block."""
    sys.modules["cupy"] = sys.modules[__name__]
    return _CuPyArray(values)


def _double():
    return ctypes.CDLL(str(CUDA_MODULE))


def count(what):
    """Of a call to the double, or of something else that it counts."""
    return _double().double_calls(what.encode()) + _double().double_count(what.encode())


@contextlib.contextmanager
def counting(*things):
    counts = {each: -count(each) for each in things}
    yield counts
    counts.update({each: counts[each] + count(each) for each in things})


@contextlib.contextmanager
def held_stream():
    """Makes a stream current that stands still until what this gives is called."""
    hold = _double().double_hold_new_stream
    hold.restype = ctypes.c_void_p
    stream = types.SimpleNamespace(ptr=hold())
    with mock.patch.object(cuda, "get_current_stream", return_value=stream):
        yield _double().double_release_stream


def assert_no_rule_was_broken():
    assert not _double().double_saw_a_broken_rule()
