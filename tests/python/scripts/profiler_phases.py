"""Steps whose phases sleep for known times: torch|tensorflow. It prints each step's least times."""

import json
import sys
import time

DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = 0.03, 0.02, 0.04, 0.01, 0.015
ALL = {
    "data": DATA,
    "forward": FORWARD,
    "backward": BACKWARD,
    "optimizer": OPTIMIZER,
    "other": OTHER,
}
STEPS = 3
expected = []


def expect(case, mode, *phases):
    expected.extend([case, mode, {phase: ALL[phase] for phase in phases}] for _ in range(STEPS))


def slowly(seconds, value):
    time.sleep(seconds)
    return value


def on_torch():
    import copy
    import pickle

    import torch

    class Slow(torch.nn.Linear):
        def forward(self, x):
            y = slowly(FORWARD, super().forward(x))
            if y.requires_grad:
                y.register_hook(lambda gradient: slowly(BACKWARD, gradient))
            return y

    class Descent(torch.optim.Optimizer):
        def step(self):
            time.sleep(OPTIMIZER)

    model = torch.nn.Sequential(Slow(2, 2), torch.nn.ReLU())
    optimizer, ones, transform = Descent(model.parameters(), {}), torch.ones(2), torch.nn.Identity()

    def loader(workers=0):
        def fetch(_):
            return slowly(DATA, transform(ones))

        return torch.utils.data.DataLoader(
            range(STEPS), None, collate_fn=fetch, num_workers=workers
        )

    def train(function, batches):
        for batch in batches:
            function(batch).sum().backward()
            optimizer.step()
            time.sleep(OTHER)

    train(model, loader())
    expect("loader", "TRAIN", *ALL)
    train(model, loader(1))
    expect("workers", "TRAIN", "forward", "backward", "optimizer")
    with torch.no_grad():
        for _ in range(STEPS):
            model(ones)
    expect("evaluation", "EVAL", "forward")
    train(model, [ones] * STEPS)
    expect("no loader", "TRAIN", "forward", "backward", "optimizer", "other")
    train(lambda x: slowly(FORWARD, x @ model[0].weight), loader())
    expect("no module", "TRAIN", "data", "forward", "optimizer")

    graphs, plain = [], pickle.loads(pickle.dumps(copy.deepcopy(torch.nn.Linear(2, 2))))
    train(torch.compile(plain, backend=lambda graph, _: graphs.append(graph) or graph), loader())
    expect("compiled", "TRAIN", "data", "optimizer", "other")
    assert len(graphs) == 1


def on_tensorflow():
    import tempfile

    import keras
    import tensorflow as tf

    def after(seconds, x):
        return tf.ensure_shape(
            tf.numpy_function(lambda v: slowly(seconds, v), [x], x.dtype), x.shape
        )

    @tf.custom_gradient
    def slow(x):
        return after(FORWARD, x), lambda gradient: after(BACKWARD, gradient)

    class Slow(keras.layers.Layer):
        def call(self, x):
            return slow(x)

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), Slow()])
    ones, optimizer = tf.ones((1, 2)), keras.optimizers.SGD()
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    data = tf.data.Dataset.from_tensors(ones).repeat(STEPS).map(lambda x: after(DATA, x))
    data = data.with_options(options)

    def step(batch, model=model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(batch))
        gradients = tape.gradient(loss, model.trainable_variables)
        for gradient, variable in zip(gradients, model.trainable_variables):
            variable.assign_sub(0 * gradient)

    for case, function in (("eager", step), ("function", tf.function(step))):
        for batch in data:
            function(batch)
            time.sleep(OTHER)
        expect(case, "TRAIN", "data", "forward", "backward", "other")
    for case, function in (("eager test", model), ("function test", tf.function(model))):
        for batch in data:
            function(batch)
        expect(case, "EVAL", "data", "forward")
    model.compile(optimizer, "mse")
    pairs = data.map(lambda x: (x, x))
    model.fit(pairs, validation_data=pairs, shuffle=False, verbose=0)
    expect("fit", "TRAIN", "forward", "backward")
    expect("validation", "EVAL", "forward")
    # The second is how `fit` fetches, but there it does so ahead.
    for fetch in (lambda it: it.get_next(), lambda it: it.get_next_as_optional().get_value()):
        iterator = iter(data)
        for _ in range(STEPS):
            step(fetch(iterator))
        expect("get_next", "TRAIN", "data", "forward", "backward")

    plain = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    compiled = tf.function(lambda batch: step(batch, plain), jit_compile=True)
    for _ in range(STEPS):
        compiled(ones)
    expect("XLA", "TRAIN")
    with tempfile.TemporaryDirectory() as folder:
        module = tf.Module()
        module.weight = tf.Variable(3.0)

        def slope(x):
            with tf.GradientTape() as tape:
                y = module.weight * x
            return tape.gradient(y, module.weight)

        module.slope = tf.function(slope, input_signature=[tf.TensorSpec(())])
        tf.saved_model.save(module, folder)
        assert b"PyFunc" not in open(f"{folder}/saved_model.pb", "rb").read()  # noqa: SIM115


if __name__ == "__main__":
    globals()[f"on_{sys.argv[1]}"]()
    with open(sys.argv[2], "w") as file:
        json.dump(expected, file)
