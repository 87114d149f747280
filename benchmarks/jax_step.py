"""Times a jitted step of two CNNs: alone, on Ringfuse, on mpi4jax and on JAX's own Gloo
collectives. Gloo listens on the host's address, so `make bench` runs this on a test host only.
"""

import socket

import jax
import jax.numpy as jnp
import mpi4jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from mpi4py import MPI

import ringfuse.jax as rf
from racing import race, report

BATCH = 64
HIDDEN = 128, 1024  # The examples' model, and the reference model.
OPTIMIZER = optax.adam(1e-4, eps=1e-3)


def loss_of(weights, images, labels):
    x = images
    for kernel, bias in weights[:2]:
        layout = "NHWC", "HWIO", "NHWC"
        x = jax.nn.relu(
            jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, layout) + bias
        )
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    (hidden, hidden_bias), (last, last_bias) = weights[2:]
    logits = jax.nn.relu(x.reshape(len(x), -1) @ hidden + hidden_bias) @ last + last_bias
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Trainer:
    """`shared` places the weights, and `own` this rank's rows."""

    def __init__(self, average, hidden, batch, shared=jnp.asarray, own=jnp.asarray):
        def step(weights, state, batch):
            updates, state = OPTIMIZER.update(average(jax.grad(loss_of)(weights, *batch)), state)
            return optax.apply_updates(weights, updates), state

        random = np.random.default_rng(0)
        shapes = (3, 3, 1, 32), (3, 3, 32, 64), (1600, hidden), (hidden, 10)
        weights = [(random.normal(0, 0.05, s).astype("f4"), np.zeros(s[-1], "f4")) for s in shapes]
        self.state = jax.tree.map(shared, (weights, OPTIMIZER.init(weights)))
        self.batch, self.step = jax.tree.map(own, batch), jax.jit(step, donate_argnums=(0, 1))

    def __call__(self):
        self.state = jax.block_until_ready(self.step(*self.state, self.batch))

    def weights(self):
        return np.concatenate([w.addressable_data(0) for w in jax.tree.leaves(self.state[0])], None)


def by_mpi4jax(gradients):
    """As one array, which is its fastest way."""
    flat, unravel = ravel_pytree(gradients)
    return unravel(mpi4jax.allreduce(flat, MPI.SUM) / rf.size())


def on_gloo(hidden, batch):
    mesh = Mesh(jax.devices(), "ranks")

    def place(*axes):
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return lambda array: jax.make_array_from_process_local_data(sharding, np.asarray(array))

    return Trainer(lambda gradients: gradients, hidden, batch, place(), place("ranks"))


def compare(title, turns, hidden, batch):
    trainers = {
        "alone": Trainer(lambda gradients: gradients, hidden, batch),
        "ringfuse": Trainer(rf.allreduce, hidden, batch),
        "mpi4jax": Trainer(by_mpi4jax, hidden, batch),
        "gloo": on_gloo(hidden, batch),
    }
    # Early, since training amplifies the peers' other rounding.
    for trainer in 3 * list(trainers.values()):
        trainer()
    weights = trainers["ringfuse"].weights()
    for peer in "mpi4jax", "gloo":
        np.testing.assert_allclose(weights, trainers[peer].weights(), atol=1e-5)
    assert not np.allclose(weights, trainers["alone"].weights(), atol=1e-5)
    figures = race(trainers, turns, 4)
    weights = trainers["ringfuse"].weights()
    np.testing.assert_array_equal(weights, rf.broadcast_object(weights))
    report(title, weights.nbytes, figures)


def main():
    rf.init()
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = rf.broadcast_object(f"127.0.0.1:{unused.getsockname()[1]}")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        rf.size(),
        rf.rank(),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    random = np.random.default_rng(rf.rank())
    batch = random.random((BATCH, 28, 28, 1), "f4"), random.integers(10, size=BATCH, dtype="i4")
    for hidden in HIDDEN:
        compare("jax_step", 60, hidden, batch)
        # A step's jitter hides what the libraries add to it. With one image there is little else.
        compare("jax_short_step", 200, hidden, [each[:1] for each in batch])


if __name__ == "__main__":
    main()
