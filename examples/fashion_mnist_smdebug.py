"""The loop of fashion_mnist_smdistributed.py, with the debugger's hook in the script.

The hook takes its settings from a job's DebugHookConfig, or from the launcher:
ringfuse run -np 2 --debug tensors python fashion_mnist_smdebug.py
"""

import smdebug.tensorflow as smd
import smdistributed.dataparallel.tensorflow as sdp
import tensorflow as tf
from fashion_mnist_smdistributed import evaluate, loss_of, make_model, parse_arguments, set_up


def main() -> None:
    training, testing = set_up(args := parse_arguments())
    model, optimizer = make_model(), tf.keras.optimizers.Adam(args.lr)
    hook = smd.KerasHook.create_from_json_file()

    @tf.function
    def train(images, labels, first_batch):
        with hook.wrap_tape(tf.GradientTape()) as tape:
            loss = loss_of(labels, model(images, training=True))
        gradients = sdp.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        if first_batch:
            sdp.broadcast_variables([*model.variables, *optimizer.variables], root_rank=0)

    for epoch in range(args.epochs):
        hook.set_mode(smd.modes.TRAIN)
        for step, (images, labels) in enumerate(training):
            train(images, labels, epoch == step == 0)
        hook.set_mode(smd.modes.EVAL)
        _, accuracy = evaluate(model, testing)
        hook.save_scalar("test_accuracy", accuracy)
        if sdp.rank() == 0:
            print(f"epoch {epoch + 1}: test accuracy {accuracy:.4f}", flush=True)


if __name__ == "__main__":
    main()
