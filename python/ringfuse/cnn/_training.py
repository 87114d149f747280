"""The data-parallel training loop."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Callable

import numpy as np
from numpy.typing import NDArray

from .._comm import world
from .._comm.collectives import barrier
from .._comm.reduce_ops import Sum
from .._comm.reductions import allreduce
from .._comm.timeline import span
from ._data import Dataset, check_split
from ._events import Events
from ._model import Model

DEFAULT_EPOCHS = 4
DEFAULT_BATCH_SIZE = 128

_PEAK_RATE = 0.05  # At the default batch size.
_LARGEST_RATE = 0.1
_WARM_UP = 0.1  # Of all steps.


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    accuracy: float  # On the test images, from 0 to 1.
    images_per_second: float  # Of training, over all ranks.
    communication_share: float  # Of the training time, averaged over the ranks; waits count.


def learning_rate(step: int, steps: int, batch_size: int) -> float:
    """Rises for the first tenth of the steps, and then falls to zero."""
    peak = min(_LARGEST_RATE, _PEAK_RATE * math.sqrt(batch_size / DEFAULT_BATCH_SIZE))
    done = (step + 0.5) / steps
    return peak * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))


def batches(examples: int, batch_size: int, epochs: int, seed: int) -> Iterator[NDArray[np.intp]]:
    """The same on every rank and for any number of ranks. A last, short batch is left out."""
    random = np.random.default_rng(seed)
    for _ in range(epochs):
        order = random.permutation(examples)
        yield from order[: examples - examples % batch_size].reshape(-1, batch_size)


def _accuracy(model: Model, dataset: Dataset) -> float:
    mine = slice(world.rank(), None, world.size())
    guesses = model.predict(dataset.test_images[mine]).argmax(axis=1)
    right = np.count_nonzero(guesses == dataset.test_labels[mine])
    return int(allreduce(right, name="correct", op=Sum)) / len(dataset.test_labels)


def train(
    dataset: Dataset,
    epochs: int = DEFAULT_EPOCHS,
    batch_size: int = DEFAULT_BATCH_SIZE,
    seed: int = 0,
    on_step: Callable[[int, int, float], None] | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
) -> TrainingResult:
    """Trains a new model, and tests it. Every rank calls it, after `ringfuse.init()`.

    `batch_size` is global: the ranks share each batch. `on_step(done, steps, loss)` follows each
    step, with the mean loss of this rank's share. Rank 0 writes event files to `tensorboard`, for
    which the model is also tested after each epoch.
    """
    rank, ranks, examples = world.rank(), world.size(), len(dataset.train_labels)
    check_split(*dataset[:2], *dataset._fields[:2])
    check_split(*dataset[2:], *dataset._fields[2:])
    if epochs < 1:
        raise ValueError(f"the number of epochs is {epochs}, but it must be at least 1")
    if not ranks <= batch_size <= examples:
        raise ValueError(
            f"the batch size is {batch_size}, but it must be from {ranks} (the number of ranks) "
            f"to {examples} (the number of training images)"
        )
    model = Model(len(range(rank, batch_size, ranks)), seed)
    steps = epochs * (examples // batch_size)
    communicating = testing = 0.0
    events = Events(tensorboard, batch_size) if tensorboard is not None and rank == 0 else None

    barrier()
    start = time.perf_counter()
    for done, batch in enumerate(batches(examples, batch_size, epochs, seed), 1):
        with span("data"):
            share = batch[rank::ranks]
            images, labels = dataset.train_images[share], dataset.train_labels[share]
        rate = learning_rate(done - 1, steps, batch_size)
        loss, seconds = model.train_step(images, labels, batch_size, rate)
        communicating += seconds
        loss *= batch_size / len(share)
        if on_step is not None:
            on_step(done, steps, loss)
        if events is not None:
            events.add_step(done, loss, time.perf_counter() - start - testing)
        if tensorboard is not None and done < steps and done % (steps // epochs) == 0:
            paused, accuracy = time.perf_counter(), _accuracy(model, dataset)
            if events is not None:
                events.add_accuracy(done, accuracy)
            testing += time.perf_counter() - paused
    training = time.perf_counter() - start - testing
    elapsed, communicating = allreduce([training, communicating], name="seconds")

    with span("evaluate"):
        accuracy = _accuracy(model, dataset)
    if events is not None:
        events.add_accuracy(steps, accuracy)
        events.close()
    return TrainingResult(
        model, accuracy, float(steps * batch_size / elapsed), float(communicating / elapsed)
    )
