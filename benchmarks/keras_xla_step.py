"""Times a step of Keras's `fit` with `jit_compile=True`, on the back end in KERAS_BACKEND.

`alone` has a plain optimizer, so XLA compiles its step whole.
"""

import runpy
from pathlib import Path

import horovod.keras as hvd
import keras
import numpy as np

from racing import race, report

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/fashion_mnist_keras.py"))
BATCH = 64


def compiled(wrap):
    keras.utils.set_random_seed(0)
    model, loss = EXAMPLE["make_model"](), keras.losses.SparseCategoricalCrossentropy(True)
    model.compile(wrap(keras.optimizers.Adam(1e-4)), loss, jit_compile=True)
    return model


def main():
    hvd.init()
    models = {
        "alone": compiled(lambda plain: plain),
        "ringfuse": compiled(hvd.DistributedOptimizer),
    }
    random = np.random.default_rng(hvd.rank())
    batch = 255 * random.random((BATCH, 28, 28, 1), "f4"), random.integers(10, size=BATCH)
    figures = race(
        {name: lambda m=m: m.train_on_batch(*batch) for name, m in models.items()}, 30, 4
    )
    weights = np.concatenate(models["ringfuse"].get_weights(), None)
    np.testing.assert_array_equal(weights, hvd.broadcast_object(weights))
    report("keras_xla_step", weights.nbytes, figures)


if __name__ == "__main__":
    main()
