"""Trains a CNN on Fashion-MNIST with Keras's `fit`, in Horovod's style.

horovodrun -np 2 python fashion_mnist_keras.py
"""

import argparse

import horovod.tensorflow.keras as hvd
import keras
import numpy as np

from ringfuse.cnn import load_fashion_mnist


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a CNN on Fashion-MNIST with Keras.")
    parser.add_argument("--data", help="the directory of the IDX files (default: Debian's)")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--limit", type=int, help="use only this many images of each split")
    parser.add_argument("--save", help="a .keras file for the trained model")
    return parser.parse_args()


def make_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(64, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )


def share_of(array: np.ndarray) -> np.ndarray:
    """Every rank gets as many rows, so that all take as many steps."""
    return array[hvd.rank() : len(array) - len(array) % hvd.size() : hvd.size()]


def main() -> None:
    args = parse_arguments()
    hvd.init()
    keras.utils.set_random_seed(hvd.rank())
    arrays = (share_of(array[: args.limit]) for array in load_fashion_mnist(args.data))
    images, labels, test_images, test_labels = arrays

    model = make_model()
    model.compile(
        optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam(args.lr)),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    history = model.fit(
        images[..., None],
        labels,
        batch_size=args.batch_size,
        epochs=args.epochs,
        shuffle=False,  # The files are in random order.
        validation_data=(test_images[..., None], test_labels),
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            hvd.callbacks.MetricAverageCallback(),
        ],
        verbose=2 if hvd.rank() == 0 else 0,
    )
    if hvd.rank() == 0:
        if args.save:
            model.save(args.save)
        print(f"on {hvd.size()} ranks: test accuracy {history.history['val_accuracy'][-1]:.4f}")


if __name__ == "__main__":
    main()
