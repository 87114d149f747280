"""The events that `torch.profiler` shows for the back end's calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch._C import _autograd


@functools.cache
def _other_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "ringfuse-events")


def begin_event(name: str, inputs: Sequence[Tensor]) -> Callable[[], None]:
    """Returns what ends it. torch takes an event that ends on another thread as asynchronous."""
    event = _autograd._record_function_with_args_enter(name, *inputs)
    end = _autograd._record_function_with_args_exit
    if torch.__version__ < "2.16":  # It would drop such an event.
        return lambda: end(event)
    return lambda: _other_thread().submit(end, event).result()
