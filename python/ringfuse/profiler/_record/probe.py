"""Reads how busy this host is."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import pynvml

from ..._base.cgroup import Cgroup
from .._samples import CPU, GPU, GPU_MEMORY, IO_WAIT, MEMORY, RATES, Reading


def _percent(part: float, whole: float) -> float:
    return min(100.0, max(0.0, 100 * part / whole)) if whole > 0 else 0.0


def _named(word: str, gpus: list[Any]) -> list[Any]:
    if word.startswith("MIG-"):  # A part of a GPU, with a UUID and memory of its own.
        return [pynvml.nvmlDeviceGetHandleByUUID(word)]
    return [
        gpu
        for index, gpu in enumerate(gpus)
        if word == str(index) or pynvml.nvmlDeviceGetUUID(gpu).startswith(word)
    ]


def _find_gpus(visible: Sequence[str] | None) -> list[Any]:
    """`visible` has the words of CUDA_VISIBLE_DEVICES, which NVML itself does not heed."""
    try:
        pynvml.nvmlInit()
        gpus = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        if visible is None:
            return gpus
        return [gpu for word in filter(None, map(str.strip, visible)) for gpu in _named(word, gpus)]
    except pynvml.NVMLError:  # There is no driver.
        return []


class Probe:
    """Each reading covers the time since the one before."""

    def __init__(self, gpus: Sequence[str] | None) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self._cgroup = Cgroup(Path("/"))
        self._gpus = _find_gpus(gpus)
        self._last: dict[object, float] = {}
        self.read()

    def read(self) -> list[Reading]:
        seconds = self._gain("time", time.monotonic())
        return [*self._cpu(seconds), self._memory(), *self._rates(seconds), *self._gpu()]

    def _gain(self, counter: object, value: float) -> float:
        earlier, self._last[counter] = self._last.get(counter, value), value
        return max(0, value - earlier)

    def _cpu(self, seconds: float) -> Iterator[Reading]:
        busy, waiting, times = [], [], psutil.cpu_times(percpu=True)
        # A container may show only its own cores, numbered from 0.
        for core in self._cores if self._cores[-1] < len(times) else range(len(times)):
            own = times[core]
            whole = self._gain((core, "all"), sum(own) - own.guest - own.guest_nice)
            idle, wait = self._gain((core, "idle"), own.idle), self._gain((core, "io"), own.iowait)
            busy.append(_percent(whole - idle - wait, whole))
            waiting.append(_percent(wait, whole))
        if (quota := self._cgroup.cores) < len(busy):  # Idle cores are then not the job's to use.
            used = self._gain("cgroup", self._cgroup.used_seconds())
            busy = [_percent(used, quota * seconds)] * math.ceil(quota)
            waiting = sorted(waiting, reverse=True)
        for index, (utilization, wait) in enumerate(zip(busy, waiting)):
            yield Reading("cpu", f"cpu{index}", CPU, utilization)
            yield Reading("cpu", f"cpu{index}", IO_WAIT, wait)

    def _memory(self) -> Reading:
        host, limit = psutil.virtual_memory(), self._cgroup.bytes
        share = _percent(self._cgroup.used_bytes(), limit) if limit < host.total else host.percent
        return Reading("memory", MEMORY, "", share)

    def _rates(self, seconds: float) -> Iterator[Reading]:
        links = [
            each
            for name, each in psutil.net_io_counters(True, nowrap=False).items()
            if name != "lo"
        ]
        counts = [sum(each.bytes_recv for each in links), sum(each.bytes_sent for each in links)]
        with contextlib.suppress(NotImplementedError):  # A sandbox may hide its disks.
            if disk := psutil.disk_io_counters(nowrap=False):
                counts += [disk.read_count + disk.write_count, disk.read_bytes, disk.write_bytes]
        for (name, kind), count in zip(RATES.items(), counts):
            rate = self._gain(name, count) / (seconds or 1)
            yield Reading(kind, name, "Algorithm" if kind == "network" else "", rate)

    def _gpu(self) -> Iterator[Reading]:
        def memory(gpu: Any) -> float:
            info = pynvml.nvmlDeviceGetMemoryInfo(gpu)
            return _percent(info.used, info.total)

        readers: dict[str, Callable[[Any], float]] = {
            GPU: lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            GPU_MEMORY: memory,
        }
        for index, gpu in enumerate(self._gpus):
            for dimension, read in readers.items():
                with contextlib.suppress(pynvml.NVMLError):  # Under MIG there is no utilisation.
                    yield Reading("gpu", f"gpu{index}", dimension, read(gpu))
