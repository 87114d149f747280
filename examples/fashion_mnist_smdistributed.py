"""Trains a CNN on Fashion-MNIST with a loop of its own, in the style of SageMaker's library.

ringfuse run -np 2 python fashion_mnist_smdistributed.py
"""

import argparse

import smdistributed.dataparallel.tensorflow as sdp
import tensorflow as tf

from ringfuse.cnn import load_fashion_mnist

loss_of = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a CNN on Fashion-MNIST with TensorFlow.")
    parser.add_argument("--data", help="the directory of the IDX files (default: Debian's)")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--limit", type=int, help="use only this many images of each split")
    parser.add_argument("--save", help="a .keras file for the trained model")
    return parser.parse_args()


def make_model() -> tf.keras.Model:
    layers = tf.keras.layers
    features = images = tf.keras.Input((28, 28, 1))
    features = layers.Rescaling(1 / 255)(features)
    for filters in 32, 64:
        features = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(features))
    features = layers.Dense(128, activation="relu")(layers.Flatten()(features))
    return tf.keras.Model(images, layers.Dense(10)(features))


def share_of(images, labels, batch_size: int) -> tf.data.Dataset:
    """Every rank gets as many rows, so that all take as many steps."""
    whole = tf.data.Dataset.from_tensor_slices((images[..., None], labels.astype("int64")))
    mine = whole.take(len(labels) - len(labels) % sdp.size()).shard(sdp.size(), sdp.rank())
    return mine.batch(batch_size).cache()


def evaluate(model: tf.keras.Model, batches: tf.data.Dataset) -> tf.Tensor:
    """The loss and the accuracy, over all ranks' shares."""
    losses, hits = [], []
    for images, labels in batches:
        losses.append(loss_of(labels, scores := model(images)))
        hits.append(tf.cast(tf.argmax(scores, 1) == labels, tf.float32))
    return sdp.oob_allreduce(tf.stack([tf.reduce_mean(losses), tf.reduce_mean(tf.concat(hits, 0))]))


def set_up(args: argparse.Namespace) -> tuple[tf.data.Dataset, tf.data.Dataset]:
    """Returns this rank's batches, for training and for testing."""
    sdp.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[sdp.local_rank()], "GPU")
        tf.config.experimental.set_memory_growth(gpus[sdp.local_rank()], True)
    tf.keras.utils.set_random_seed(0)
    arrays = [array[: args.limit] for array in load_fashion_mnist(args.data)]
    return share_of(*arrays[:2], args.batch_size), share_of(*arrays[2:], 500)


def main() -> None:
    training, testing = set_up(args := parse_arguments())
    model, optimizer = make_model(), tf.keras.optimizers.Adam(args.lr)

    @tf.function
    def train(images, labels, first_batch):
        with tf.GradientTape() as tape:
            loss = loss_of(labels, model(images, training=True))
        tape = sdp.DistributedGradientTape(tape)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        if first_batch:  # The optimizer has no state before its first step.
            sdp.broadcast_variables(model.variables, root_rank=0)
            sdp.broadcast_variables(optimizer.variables, root_rank=0)
        return sdp.oob_allreduce(loss)

    for epoch in range(args.epochs):
        for step, (images, labels) in enumerate(training):
            loss = train(images, labels, epoch == step == 0)
        test_loss, accuracy = evaluate(model, testing)
        if sdp.rank() == 0:
            losses = f"loss {loss:.4f}, test loss {test_loss:.4f}"
            print(f"epoch {epoch + 1}: {losses}, test accuracy {accuracy:.4f}", flush=True)
    if args.save and sdp.rank() == 0:
        model.save(args.save)


if __name__ == "__main__":
    main()
