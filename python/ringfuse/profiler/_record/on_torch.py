"""Finds the phases of PyTorch's steps."""

from __future__ import annotations

import contextlib
import json
import time
import warnings
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import dataloader

from ..._capture.patching import wrap
from ..._capture.torch import is_compiling, listeners, patch_torch
from ..._comm.observers import BACKWARD, FORWARD, OPTIMIZER, OTHER
from .._config import OPERATORS
from .._events import Event, event
from .recorder import Recorder

_DEVICES = {"cpu_op": "CPU", "kernel": "GPU", "gpu_memcpy": "GPU", "gpu_memset": "GPU"}
_FIRST_GPU_ROW = 1 << 23  # Above every thread's number.
_prepared = weakref.WeakSet[Any]()  # A profiler that warms up is not yet enabled.


@contextlib.contextmanager
def _trace(folder: Path, operators: list[Event]) -> Iterator[None]:
    if _prepared or torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        raise ValueError("the script runs torch.profiler itself")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (profile := torch.profiler.profile()).start()
    try:
        yield
    except GeneratorExit:  # A fork drops its windows. It cannot stop safely, and must not go on.
        torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]
        raise
    profile.stop()
    profile.export_chrome_trace(str(path := folder / "trace.json"))
    trace = json.loads(path.read_bytes())
    base = trace.get("baseTimeNanoseconds", 0) / 1e9
    for each in trace["traceEvents"]:
        if device := _DEVICES.get(each.get("cat")):
            begin, row = base + each["ts"] / 1e6, each["tid"] + _FIRST_GPU_ROW * (device == "GPU")
            end = begin + each["dur"] / 1e6
            operators.append(event(each["name"], "operator", row, begin, end, device=device))


class _Steps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._root: int | None = None  # The first module that this pass has called.
        self._is_in_backward = False
        # A global hook slows every module's call, so it is taken out during a training pass. It
        # comes back under the same key, since torch.compile would compile again for another.
        handle = register_module_forward_pre_hook(self._on_module)
        self._hooks: Any = handle.hooks_dict_ref()
        self._key = handle.id

    def _await_forward(self) -> None:
        self._root = None
        self._hooks[self._key] = self._on_module

    def _is_ours(self) -> bool:
        return self._recorder.follows_caller() and dataloader.get_worker_info() is None

    def _on_module(self, module: torch.nn.Module, inputs: Any) -> None:
        if is_compiling() or self._root not in (None, id(module)) or not self._is_ours():
            return
        if self._root is not None:  # An evaluation's next batch.
            self._recorder.phase_timer.finish()
        self._root = id(module)
        self._recorder.windows.framework = "pytorch", _trace
        self._recorder.enter(FORWARD)
        if module.training and torch.is_grad_enabled():
            self._hooks.pop(self._key, None)

    def begin_backward(self, roots: Any) -> bool:
        recorder = self._recorder
        if self._is_in_backward or not recorder.is_on:
            return False
        if self._root is None:  # The model is a plain or a compiled function.
            recorder.windows.framework = "pytorch", _trace
            recorder.phase_timer.record(FORWARD, time.monotonic())
        self._hooks.pop(self._key, None)
        recorder.enter(BACKWARD)
        self._is_in_backward = True
        return True

    def end_backward(self, is_outermost: bool) -> None:
        if is_outermost:
            self._is_in_backward = False
            self._recorder.enter(OTHER)
            self._await_forward()

    def before_optimizer(self, *_: object) -> None:
        if not is_compiling():
            self._recorder.enter(OPTIMIZER)

    def after_optimizer(self, *_: object) -> None:
        if not is_compiling():
            self._recorder.enter(OTHER)

    def iterate(self, original: Any, loader: Any) -> Any:
        about = self._recorder.about
        about["loader_workers"] = max(about.get("loader_workers", 0), loader.num_workers)
        return self._load("DataLoader::Iter", original, loader)

    def fetch(self, original: Any, iterator: Any) -> Any:
        return self._load("DataLoaderIter::GetNext", original, iterator)

    def _load(self, name: str, original: Any, owner: Any) -> Any:
        if is_compiling() or not self._is_ours():
            return original(owner)
        self._await_forward()
        self._recorder.windows.framework = "pytorch", _trace
        return self._recorder.load(name, original, owner)


def _give_way_to_profilers(recorder: Recorder) -> None:
    give_way, profiler = partial(recorder.windows.give_way, OPERATORS), torch.autograd.profiler

    def prepare(original: Any, profile: Any) -> None:
        give_way(original, profile)
        _prepared.add(profile)

    def end(original: Any, profile: Any, *details: Any, **named: Any) -> Any:
        _prepared.discard(profile)
        return original(profile, *details, **named)

    wrap(profiler.profile, "_prepare_trace", prepare)
    wrap(profiler.profile, "__exit__", end)
    for kind in (profiler.emit_itt, profiler.emit_nvtx):
        wrap(kind, "__enter__", give_way)


def watch(recorder: Recorder) -> None:
    steps = _Steps(recorder)
    listeners.append(steps)
    wrap(dataloader.DataLoader, "__iter__", steps.iterate)
    wrap(dataloader._BaseDataLoaderIter, "__next__", steps.fetch)
    register_optimizer_step_pre_hook(steps.before_optimizer)
    register_optimizer_step_post_hook(steps.after_optimizer)
    patch_torch()
    _give_way_to_profilers(recorder)
