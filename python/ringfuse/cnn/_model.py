"""The model itself: a thin layer over the C++ one."""

from __future__ import annotations

import hashlib
import math
import os
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._comm import observers, world
from ._data import as_images, as_labels

try:
    from .. import _cnn
except ImportError as error:
    raise ImportError(
        f"the reference model did not load ({error}). Install oneDNN with its headers "
        "(libdnnl-dev), then reinstall Ringfuse."
    ) from None


class Step(NamedTuple):
    loss: float  # This rank's share: the shares add up to the batch's mean loss.
    communication_seconds: float


def _thread_count() -> int:
    """This rank's share of the cores, or 0 if the user has chosen."""
    if os.environ.get("OMP_NUM_THREADS"):
        return 0
    neighbours = world.local_size() if world.is_initialized() else 1
    return max(1, len(os.sched_getaffinity(0)) // neighbours)


class Model:
    """conv 32x3x3, ReLU, pool, conv 64x3x3, ReLU, pool, dense 1024, ReLU, dense 10.

    It takes up to `batch_size` images a step on this rank. Equal seeds give equal weights. Use it
    from one thread at a time.
    """

    def __init__(self, batch_size: int, seed: int = 0) -> None:
        if not 0 <= seed < 2**64:
            raise ValueError(f"the seed is {seed}, but it must be from 0 to 2**64 - 1")
        self._batch_size = batch_size
        self._native = _cnn.Model(batch_size, seed, _thread_count(), world.current)

    @property
    def parameters(self) -> dict[str, NDArray[np.float32]]:
        """Writable views, from "conv1.weight" to "dense2.bias", in PyTorch's shapes."""
        return self._native.parameters()

    @property
    def gradients(self) -> dict[str, NDArray[np.float32]]:
        """Views of the last gradients, with the same keys."""
        return self._native.gradients()

    def weights_sha256(self) -> str:
        """The digest of all the parameters' bytes, in order."""
        return hashlib.sha256(b"".join(p.tobytes() for p in self.parameters.values())).hexdigest()

    def predict(self, images: ArrayLike) -> NDArray[np.float32]:
        """The logits of any number of images."""
        array = as_images(images)
        batches = np.split(array, range(self._batch_size, len(array), self._batch_size))
        return np.concatenate([self._native.forward(batch) for batch in batches])

    def compute_gradients(self, images: ArrayLike, labels: ArrayLike) -> float:
        """Sets `gradients` on this rank alone, and returns the mean cross-entropy."""
        return self._native.compute_gradients(as_images(images), as_labels(labels))

    def train_step(
        self,
        images: ArrayLike,
        labels: ArrayLike,
        global_batch_size: int,
        learning_rate: float,
        momentum: float = 0.9,
    ) -> Step:
        """One step of SGD on this rank's share of a batch. Every rank calls it."""
        if global_batch_size < 1:
            raise ValueError("global_batch_size must be at least 1")
        if not (math.isfinite(learning_rate) and math.isfinite(momentum)):
            raise ValueError("learning_rate and momentum must be finite")
        batch = as_images(images), as_labels(labels)
        if recorder := observers.recorder:
            recorder.enter(observers.FORWARD)
        loss, seconds, forward_end, backward_end = self._native.train_step(
            world.communicator(), *batch, global_batch_size, learning_rate, momentum
        )
        if recorder:
            recorder.end_call((observers.FORWARD, forward_end), (observers.BACKWARD, backward_end))
        return Step(loss, seconds)
