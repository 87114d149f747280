"""The rules on the hosts' samples. Where a host has no GPU, they judge its cores and memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._rules.parameters import Count
from .._format import Table
from .._profile import Host, Profile
from .._samples import BUSIEST_CORE, CPU, GPU, GPU_MEMORY, IO_WAIT, MEMORY
from ._rule import Finding, NoData, Rule, percent

# Training uses one thread of a core's two, so a busy host shows as half used.
_CPU_SCALE = 0.5
_IDLE_HOST = 70 * _CPU_SCALE
_UNEVEN_HOSTS = 20  # Percentage points.
_BINS = 50


class OfSamples(Rule):
    patience: int = 1000

    _IS_SYMPTOM = True

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        super().__init__(parameters)
        self._findings: list[Finding] = []

    def see(self, host: Host, profile: Profile) -> None:
        if profile.loop_began and profile.loop_ended:  # Devices rest before it and after.
            host = host.between(profile.loop_began, profile.loop_ended)
        if len(host.times) > max(1, self.patience) and (CPU in host.columns or host.gpus(GPU)):
            self.datapoints += len(host.times)
            gaps = np.diff(host.times)
            self._findings += self._look(host, float(np.median(gaps)))

    def _look(self, host: Host, interval: float) -> Iterator[Finding]:
        raise NotImplementedError

    def judge(self, profile: Profile) -> Finding | None:
        if not self.datapoints:
            raise NoData(f"patience needs over {self.patience} samples of training from a host")
        if not self._findings:
            return None
        worst = max(self._findings, key=lambda finding: finding.seconds)
        more = f" {len(self._findings) - 1} more are like it." if self._findings[1:] else ""
        violations = sum(finding.violations for finding in self._findings)
        return worst._replace(evidence=worst.evidence + more, violations=violations)

    def _percentiles(self, values: Table, window: int, *percents: float) -> Table:
        """Of each window that ends after the patience. The last one ends with the samples."""
        window = min(window, len(values))
        count = min(len(values) // window, -((self.patience - len(values)) // window))
        ordered = np.sort(values[len(values) - count * window :].reshape(count, window))
        known = np.count_nonzero(~np.isnan(ordered), axis=1)  # NaN sorts last.
        places = np.outer(percents, np.maximum(0, known - 1)) / 100
        low, high = (ordered[np.arange(count), f(places).astype(int)] for f in (np.floor, np.ceil))
        result: Table = low + (high - low) * (places % 1)
        return result


def _column(host: Host, name: str) -> Table:
    return host.columns.get(name, np.full(len(host.times), np.nan))


def _devices(host: Host) -> Iterator[tuple[str, Table, Table, float]]:
    """Each one's name, use, memory, and what a threshold for a GPU is multiplied by."""
    for name, use in (gpus := host.gpus(GPU)).items():
        yield f"{name} of {host.name}", use, _column(host, f"{GPU_MEMORY}:{name}"), 1
    if not gpus:
        yield f"the CPU of {host.name}", host.columns[CPU], _column(host, MEMORY), _CPU_SCALE


def _idle_share(use: Table, scale: float) -> float:
    return max(0, 1 - float(np.nanmean(use)) / (100 * scale))


class LowGPUUtilization(OfSamples):
    """A device is underused, or its use swings."""

    threshold_p95: float = 70
    threshold_p5: float = 10
    window: Count = 500

    def _look(self, host: Host, interval: float) -> Iterator[Finding]:
        for name, use, _, scale in _devices(host):
            p5, p95 = self._percentiles(use, self.window, 5, 95) / scale
            low = p95 < self.threshold_p95
            bad = low | ((p95 > self.threshold_p95) & (p5 < self.threshold_p5))
            if count := int(bad.sum()):
                how = "is low" if 2 * low.sum() >= count else "swings"
                yield Finding(
                    f"The use of {name} {how}.",
                    f"In {count} of {len(bad)} windows, it lies between about "
                    f"{scale * np.median(p5[bad]):.0f}% and {scale * np.median(p95[bad]):.0f}%.",
                    "Look at the step's phases for what it waits for, or give it a larger batch."
                    if scale == 1
                    else "Run more ranks or more threads on it.",
                    _idle_share(use, scale) * interval * len(use),
                    violations=count,
                )


class BatchSize(OfSamples):
    """The host, a device and its memory all have room."""

    cpu_threshold_p95: float = 70
    gpu_threshold_p95: float = 70
    gpu_memory_threshold_p95: float = 70
    window: Count = 500

    def _look(self, host: Host, interval: float) -> Iterator[Finding]:
        [cpu] = self._percentiles(_column(host, CPU), self.window, 95)
        if not (calm := cpu < self.cpu_threshold_p95).any():
            return
        for name, use, memory, scale in _devices(host):
            [busy], [full] = (self._percentiles(each, self.window, 95) for each in (use, memory))
            bad = calm & (busy < scale * self.gpu_threshold_p95)
            if count := int((bad := bad & (full < self.gpu_memory_threshold_p95)).sum()):
                yield Finding(
                    f"The batch leaves {name} with room.",
                    f"In {count} of {len(bad)} windows, its use stays under {busy[bad].max():.0f}% "
                    f"and its memory under {full[bad].max():.0f}%.",
                    "Try a larger batch, or a smaller machine.",
                    _idle_share(use, scale) * interval * len(use) * count / len(bad),
                    violations=count,
                )


class Bottleneck(OfSamples):
    threshold: float = 50
    gpu_threshold: float = 10

    def _starved(
        self, host: Host, interval: float, is_held: Table, holder: str, advice: str
    ) -> Iterator[Finding]:
        if gpus := list(host.gpus(GPU).values()):
            idle, rests = np.fmin.reduce(gpus) < self.gpu_threshold, "a GPU is idle"
        else:
            idle, rests = host.columns[CPU] < _IDLE_HOST, "most cores are idle"
        count = int((is_held & idle).sum())
        if 100 * (share := count / len(idle)) > self.threshold:
            cause = f"On {host.name}, {rests} while {holder}."
            evidence = f"That holds in {percent(share)} of {len(idle)} samples."
            yield Finding(cause, evidence, advice, count * interval, violations=count)


class CPUBottleneck(Bottleneck):
    """A device idles while a core is saturated."""

    cpu_threshold: float = 90

    def _look(self, host: Host, interval: float) -> Iterator[Finding]:
        advice = "Spread that work, which is often loading data, over more processes."
        is_held = _column(host, BUSIEST_CORE) > self.cpu_threshold
        return self._starved(host, interval, is_held, "one core is saturated", advice)


class IOBottleneck(Bottleneck):
    """A device idles while a core waits for the disk."""

    io_threshold: float = 50

    def _look(self, host: Host, interval: float) -> Iterator[Finding]:
        advice = "Read ahead, keep the data in fewer and larger files, or use a faster disk."
        is_held = _column(host, IO_WAIT) > self.io_threshold
        return self._starved(host, interval, is_held, "a core waits for the disk", advice)


class GPUMemoryIncrease(OfSamples):
    """A GPU's memory jumps, or a host's keeps growing."""

    increase: float = 5
    window: Count = 10

    def _look(self, host: Host, interval: float) -> Iterator[Finding]:
        advice = "Look for tensors that outlive their step, such as a list of losses with graphs."
        for name, memory in host.gpus(GPU_MEMORY).items():
            sums, width = np.cumsum(np.r_[0, memory[~np.isnan(memory)]], dtype="f8"), self.window
            ends = np.arange(max(self.patience, width) + 1, len(sums))
            newer = (sums[ends] - sums[ends - width]) / width
            older = (sums[ends - 2] - sums[ends - width - 1]) / max(1, width - 1)
            if width > 1 and (count := int((newer - older > self.increase).sum())):
                evidence = f"Its moving mean rose by up to {(newer - older).max():.1f} points."
                cause = f"The memory of {name} of {host.name} jumps."
                yield Finding(cause, evidence, advice, 0, violations=count)
        memory = (memory := _column(host, MEMORY))[~np.isnan(memory)]
        if not host.gpus(GPU_MEMORY) and len(memory) >= 4:
            levels = np.array([np.median(quarter) for quarter in np.array_split(memory, 4)])
            if (np.diff(levels) > self.increase / 3).all():
                evidence = f"It rose from {levels[0]:.0f}% to {levels[-1]:.0f}%, in every quarter."
                yield Finding(f"The memory of {host.name} keeps growing.", evidence, advice, 0)


def _distance(first: Table, second: Table) -> float:
    """Jensen and Shannon's, between two distributions."""
    middle = (first + second) / 2
    halves = (p[p > 0] @ np.log(p[p > 0] / middle[p > 0]) for p in (first, second))
    return float(np.sqrt(max(0, sum(halves) / 2)))


class LoadBalancing(OfSamples):
    """The GPUs of a host, or the hosts that have none, are used unevenly."""

    threshold: float = 0.5

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        super().__init__(parameters)
        self._hosts: list[tuple[float, str, Table]] = []

    def _look(self, host: Host, interval: float) -> Iterator[Finding]:
        devices = [
            (float(np.nanmean(use)), name, counts / counts.sum())
            for name, use, _, _ in _devices(host)
            if (counts := np.histogram(use, _BINS, (0, 100))[0]).any()
        ]
        pairs = list(itertools.combinations(devices, 2))
        if not host.gpus(GPU):
            pairs = [
                (a, b) for a in devices for b in self._hosts if abs(a[0] - b[0]) > _UNEVEN_HOSTS
            ]
            self._hosts += devices
        apart = [
            (d, pair) for pair in pairs if (d := _distance(pair[0][2], pair[1][2])) > self.threshold
        ]
        if apart:
            distance, pair = max(apart, key=lambda each: abs(each[1][0][0] - each[1][1][0]))
            (low, idler, _), (high, worker, _) = sorted(pair, key=lambda device: device[0])
            yield Finding(
                f"The load is uneven: {worker} is {high:.0f}% used, and {idler} {low:.0f}%.",
                f"Their histograms are {distance:.2f} apart.",
                "Give each device one rank, and each rank an equal share of the work.",
                (high - low) / 200 * interval * len(host.times),
                violations=len(apart),
            )
