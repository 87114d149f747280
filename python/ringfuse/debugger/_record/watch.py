"""What every worker records, whatever the schedule, for NonFiniteSource and ReplicaDivergence."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ... import _core
from ..._comm import operations
from ..._comm.process_sets import ProcessSet, on_regroup
from .._format import Statistics, for_json
from .._tensors import copy_of, first_non_finite, statistics_of
from .recorder import Recorder, guarded

Named = Callable[[], Iterable[tuple[str, Any]]]

# Scripts broadcast their weights after the first step, at the latest.
_FIRST_COMPARISON = 2
# The operation itself then says what is wrong with the tensor.
_UNREADABLE = TypeError, ValueError, RuntimeError, BufferError


class Watch:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        # The framework sets these. The gradients come in the order of the backward pass.
        self.weights: Named = tuple
        self.gradients: Named = tuple
        self.name_gradient: Callable[[Any], str] = str
        self._is_scaled = self._has_seen = self._has_found = False
        self._suspect: dict[str, Any] | None = None
        self._steps = self._steps_together = -1
        self._operations = self._regroups = 0
        self._group: list[int] | None = None
        operations.watchers.append(self._on_reduce)
        on_regroup.append(regroup := self._regroup)
        recorder.on_close.append(lambda: on_regroup.remove(regroup))
        recorder.on_close.append(lambda: operations.watchers.remove(self._on_reduce))
        recorder.on_close.append(self._settle)

    @property
    def is_looking(self) -> bool:
        """For values that are not finite, in this step."""
        interval = self.recorder.config.non_finite_interval
        is_due = interval and max(self._steps, 0) % interval == 0
        return bool(is_due and self.recorder.is_on and not (self._has_found or self._suspect))

    def note_loss_scaler(self) -> None:
        if not self._is_scaled:
            self._is_scaled = True
            self.recorder.note(scaled=True)

    def begin_training_step(self) -> bool:
        """Returns whether the weights are due for `compare`."""
        if self._suspect:
            self._settle()
        self._steps += 1
        self._steps_together += 1
        self._operations = 0
        step, interval = self._steps_together, self.recorder.config.divergence_interval
        if self.recorder.workers == 1 or not interval or step < _FIRST_COMPARISON:
            return False
        return step == _FIRST_COMPARISON or step % interval == 0

    def compare(self, weights: Iterable[tuple[str, Any]]) -> None:
        digests = []
        for name, weight in weights:
            with contextlib.suppress(TypeError, RuntimeError):  # Such as a shard, which is no copy.
                array = copy_of(weight)
                norm = Statistics.unpack(statistics_of(array), array.size).reduction("l2")
                digests.append(
                    [name, array.shape, zlib.crc32(array.reshape(-1).data), for_json(norm)]
                )
        key = [self._regroups, self._steps_together, self._group]
        self.recorder.note(digests=digests, key=key, at=self._step_number())

    def _step_number(self) -> int:
        return self.recorder.step.number if self.recorder.step else 0

    def _regroup(self) -> None:
        """A rank that joined early has taken fewer steps than the others."""
        self._regroups += 1
        self._steps_together = -1

    @guarded
    def _on_reduce(
        self,
        tensors: Sequence[Any],
        name: str | None,
        process_set: ProcessSet,
        contents: operations.Contents,
    ) -> None:
        interval = self.recorder.config.non_finite_interval
        if not self._has_seen:
            self._has_seen = True
            self.recorder.note(watches=interval)
        if process_set.process_set_id:
            ranks = list(process_set.ranks or ())
            self._group = ranks if len(ranks) < self.recorder.workers else self._group
        self._operations += 1
        if not self.is_looking:
            return
        try:
            if _core.known_to_be_finite(tensors):  # Usually, this is all that a step pays.
                return
        except _UNREADABLE:
            return
        for index, tensor in enumerate(tensors):
            try:
                element = first_non_finite(tensor)
            except _UNREADABLE:
                continue
            if element is not None:
                self._suspect = {
                    "order": [self._steps, self._operations],
                    "at": self._step_number(),
                    "operation": name,
                    "tensor": self._name(contents[index] if contents else (), element) or name,
                    "value": str(copy_of(tensor).flat[element]),
                }
                if not self._is_scaled:
                    self._settle()
                return

    def _name(self, parts: Sequence[tuple[Any, int]], element: int) -> str | None:
        for variable, count in parts:
            if element < count or len(parts) == 1:
                return self.name_gradient(variable)
            element -= count
        return _first_non_finite_of(self.gradients)

    @guarded
    def _settle(self) -> None:
        """An overflow that a loss scaler has kept from the weights is no finding."""
        suspect, self._suspect = self._suspect, None
        if suspect and (not self._is_scaled or _first_non_finite_of(self.weights)):
            self._has_found = True
            self.recorder.note(non_finite=suspect)


def _first_non_finite_of(tensors: Named) -> str | None:
    return next((name for name, each in tensors() if first_non_finite(each) is not None), None)
