"""Plain TensorFlow scripts, which keep their own values under the names that they are saved by."""

import pickle
import sys

import numpy as np
import tensorflow as tf

STEPS, BATCH = 3, 4


def name_of(variable):
    return getattr(variable, "path", variable.name)


def make():
    tf.keras.utils.set_random_seed(0)
    inputs = tf.keras.Input([4])
    hidden = tf.keras.layers.Dense(6, activation="relu", name="hidden")(inputs)
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(3, name="last")(hidden))
    random = np.random.default_rng(0)
    data = (
        random.normal(size=(STEPS, BATCH, 4)).astype("f"),
        random.integers(3, size=(STEPS, BATCH)),
    )
    return model, tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True), *data


def loop(trace=tf.function, wrap_tape=lambda tape: tape, in_step=lambda loss: None):
    """Ends with a step of evaluation."""
    (model, loss_of, *data), optimizer, seen = make(), tf.keras.optimizers.SGD(0.5), {}

    @trace
    def train(inputs, labels):
        with wrap_tape(tf.GradientTape()) as tape:
            scores = model(inputs, training=True)
            loss = loss_of(labels, scores)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        in_step(loss)
        return {"loss": loss, "predictions": scores, "last/outputs": scores}, gradients

    for step, (inputs, labels) in enumerate(zip(*map(tf.constant, data))):
        before = {f"weights/{name_of(each)}": each.numpy() for each in model.trainable_variables}
        own, gradients = train(inputs, labels)
        for variable, gradient in zip(model.trainable_variables, gradients):
            own[f"gradients/{name_of(variable).removesuffix(':0')}Grad"] = gradient
        own |= {**before, "labels": labels, "model_input": inputs}
        seen |= {(name, step): np.array(value) for name, value in own.items()}
    seen["loss", STEPS] = trace(lambda: loss_of(labels, model(inputs)))().numpy()
    return seen


def fit(*callbacks):
    (model, loss_of, inputs, labels), seen = make(), {}

    def before(step, logs):
        for layer in model.layers:
            for each in layer.weights:
                seen[f"{layer.name}/weights/{name_of(each)}", step] = each.numpy()

    own = tf.keras.callbacks.LambdaCallback(
        on_train_batch_begin=before,
        on_train_batch_end=lambda step, logs: seen.update({("loss", step): logs["loss"]}),
        on_epoch_end=lambda epoch, logs: seen.update({("val_loss", STEPS): logs["val_loss"]}),
    )
    model.compile(tf.keras.optimizers.SGD(0.5), loss_of, metrics=["accuracy"])
    data, tested = (inputs.reshape(-1, 4), labels.reshape(-1)), (inputs[0], labels[0])
    model.fit(
        *data, BATCH, verbose=0, shuffle=False, validation_data=tested, callbacks=[own, *callbacks]
    )
    return seen


if __name__ == "__main__":
    seen = loop(), fit()
    variable = tf.Variable(1.0)

    @tf.function(jit_compile=True)
    def compiled():
        with tf.GradientTape() as tape:
            loss = variable * variable
        return tape.gradient(loss, variable)

    assert compiled() == 2
    with open(sys.argv[1], "wb") as file:
        pickle.dump(seen, file)
