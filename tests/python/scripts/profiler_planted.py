"""Trains on Fashion-MNIST with one cause of slowness: FRAMEWORK CAUSE STEPS."""

import os
import runpy
import sys
import time
from pathlib import Path

framework, cause, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
rank = int(os.environ["HOROVOD_RANK"])
if (cause, rank) == ("threads", 1):
    os.environ["OMP_NUM_THREADS"] = os.environ["TF_NUM_INTRAOP_THREADS"] = str(8 * os.cpu_count())

import numpy as np  # noqa: E402

import ringfuse as rf  # noqa: E402
from ringfuse.cnn import Model, load_fashion_mnist  # noqa: E402

BATCH, DELAY = 64, 0.05
EXAMPLES = Path(__file__).parents[3] / "examples"


def fetch(step):
    if (cause, rank) == ("loader", 1):
        time.sleep(DELAY)
    rows = slice(start := (2 * step + rank) % 400 * BATCH, start + BATCH)
    return images[rows], labels[rows]


def after_step():
    if (cause, rank) == ("rank", 1):
        time.sleep(DELAY)
    for _ in range(3000 if cause == "small" else 0):
        rf.allreduce(np.ones(4, "f4"))


def on_cnn():
    model = Model(BATCH)
    for step in range(steps):
        with rf.span("data"):
            batch = fetch(step)
        model.train_step(*batch, 2 * BATCH, 0.01)
        after_step()


def on_torch():
    import horovod.torch as hvd
    import torch

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    model = runpy.run_path(str(EXAMPLES / "fashion_mnist_horovod.py"))["make_model"]()
    model[-1] = torch.nn.Sequential(torch.nn.Linear(800, 256), torch.nn.Linear(256, 10))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01))
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    for some, truth in torch.utils.data.DataLoader(range(steps), None, collate_fn=fetch):
        optimizer.zero_grad()
        scores = model(torch.tensor(some).unsqueeze(1) / 255)
        torch.nn.functional.cross_entropy(scores, torch.tensor(truth).long()).backward()
        optimizer.step()
        after_step()


def on_keras():
    import horovod.tensorflow.keras as hvd
    import keras

    model = runpy.run_path(str(EXAMPLES / "fashion_mnist_keras.py"))["make_model"]()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01)), loss)

    def batches():
        for some, truth in map(fetch, range(steps)):
            time.sleep(2 * DELAY * ((cause, rank) == ("loader", 1)))  # Keras fetches ahead.
            yield some[..., None], truth

    after = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: after_step())
    after.async_safe = False
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    model.fit(
        batches(), steps_per_epoch=steps, callbacks=[broadcast, after], shuffle=False, verbose=0
    )


rf.init()
images, labels, *_ = load_fashion_mnist()
if (cause, rank) == ("start", 1):
    time.sleep(15)
globals()[f"on_{framework}"]()
