"""Trains a CNN on Fashion-MNIST under whichever TensorFlow strategy the job's distribution names.

ringfuse job run fashion_mnist_job.yaml
"""

import argparse
import os

import keras
import tensorflow as tf

import ringfuse.tensorflow
from ringfuse.cnn import load_fashion_mnist


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a CNN under a tf.distribute strategy.")
    parser.add_argument("--data", default=os.environ.get("SM_CHANNEL_TRAINING"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=128, help="over all replicas")
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--limit", type=int, help="use only this many images of each split")
    parser.add_argument("--tensorboard", default="/opt/ml/output/tensorboard")
    return parser.parse_args()


def make_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(10),
        ]
    )


def main() -> None:
    args = parse_arguments()
    strategy = ringfuse.tensorflow.strategy()
    arrays = (array[: args.limit] for array in load_fashion_mnist(args.data))
    images, labels, test_images, test_labels = arrays
    with strategy.scope():
        model, optimizer = make_model(), keras.optimizers.Adam(args.lr)
        optimizer.build(model.trainable_variables)

    def dataset_of(context: tf.distribute.InputContext) -> tf.data.Dataset:
        share = tf.data.Dataset.from_tensor_slices((images[..., None], labels.astype("int32")))
        share = share.shard(context.num_input_pipelines, context.input_pipeline_id)
        size = context.get_per_replica_batch_size(args.batch_size)
        return share.shuffle(10_000).repeat().batch(size, drop_remainder=True)

    def replica_step(some: tf.Tensor, truth: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(truth, model(some))
            loss = tf.nn.compute_average_loss(losses, global_batch_size=args.batch_size)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    @tf.function
    def step(batches: tf.distribute.DistributedIterator) -> None:
        strategy.run(replica_step, next(batches))

    # Keras 3's `fit` runs under neither strategy of several hosts, so this is a custom loop.
    coordinator = None
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        batches = iter(
            coordinator.create_per_worker_dataset(
                lambda: strategy.distribute_datasets_from_function(dataset_of)
            )
        )
    else:
        batches = iter(strategy.distribute_datasets_from_function(dataset_of))

    leads = os.environ.get("SM_CURRENT_HOST", "algo-1") == "algo-1"
    events = tf.summary.create_file_writer(args.tensorboard) if leads else None
    tested = make_model()
    for epoch in range(1, args.epochs + 1):
        for _ in range(len(labels) // args.batch_size):
            coordinator.schedule(step, [batches]) if coordinator else step(batches)
        if coordinator:
            coordinator.join()
        tested.set_weights(model.get_weights())
        if leads:
            guesses = tested.predict(test_images[..., None], batch_size=500, verbose=0).argmax(1)
            accuracy = (guesses == test_labels).mean()
            print(f"epoch {epoch} under {type(strategy).__name__}: test accuracy {accuracy:.4f}")
            with events.as_default(epoch):
                tf.summary.scalar("accuracy", accuracy)
            events.flush()
    if leads:
        tested.save(os.path.join(os.environ.get("SM_MODEL_DIR", "."), "model.keras"))


if __name__ == "__main__":
    main()
