"""Optax's optimizers on several ranks, and programs that still run when something ends."""

import contextlib
import dataclasses
import os
import signal
import sys
import textwrap
import threading
import time
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ringfuse.jax as rf
from jobs import DIED, SPARING_SURVIVORS, Job, needs_mpi, on_ranks, run, succeed

ROWS = np.random.default_rng(0).normal(size=(5, 6, 4)).astype("f4")  # Steps of joined batches.
OPTIMIZERS = {
    "adam": lambda wrap: wrap(optax.adam(0.1)),
    "clipped": lambda wrap: wrap(optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1))),
    "accumulated": lambda wrap: optax.MultiSteps(wrap(optax.sgd(0.1, 0.9)), 2),
    "by the loss": lambda wrap: wrap(optax.polyak_sgd()),
}


def train(optimizer, seed, batches, start=lambda weights: weights):
    def loss(weights, rows):
        return jnp.mean((jnp.tanh(rows[:, 1:] @ weights["w"]) + weights["b"] - rows[:, 0]) ** 2)

    @jax.jit
    def step(weights, state, rows):
        value, gradients = jax.value_and_grad(loss)(weights, rows)
        updates, state = optimizer.update(gradients, state, weights, value=value)
        return optax.apply_updates(weights, updates), state

    weights = start({"w": jax.random.normal(jax.random.key(seed), [3]), "b": jnp.float32(seed)})
    state = optimizer.init(weights)
    for rows in batches:
        weights, state = step(weights, state, rows)
    return np.append(weights["w"], weights["b"])


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks("jax_trio")
def test_the_ranks_reach_one_processs_weights(rank, name):
    make = OPTIMIZERS[name]
    got = train(make(rf.DistributedOptimizer), rank, ROWS[:, rank::3], rf.broadcast_parameters)
    np.testing.assert_allclose(got, train(make(lambda plain: plain), 0, ROWS), 1e-4, 1e-6)
    np.testing.assert_array_equal(got, rf.broadcast_object(got, 0))


@on_ranks("jax_trio")
def test_what_cannot_work_is_refused(rank):
    for cause, optimizer, options in [
        ("expected an Optax optimizer", optax.adam, {}),
        ("distributed already", rf.DistributedOptimizer(optax.sgd(1)), {}),
        ("only op=Average and op=Sum", optax.sgd(1), {"op": rf.Max}),
    ]:
        with pytest.raises(ValueError, match=cause):
            rf.DistributedOptimizer(optimizer, **options)
    searching = rf.DistributedOptimizer(optax.lbfgs())
    with pytest.raises(NotImplementedError, match="line search"):
        searching.update(1.0, searching.init(jnp.ones(1)), 1.0, value=1.0, grad=1.0, value_fn=abs)


@on_ranks("jax_trio")
def test_parameters_are_broadcast_for_a_script_that_drops_the_result(rank):
    inner = [jnp.full(2, rank), (np.float32(rank), None)]
    weights = {"inner": inner, "b": jnp.float32(rank)}
    jax.jit(lambda: rf.broadcast_parameters(weights, 2))()
    assert weights["b"] == rank  # A trace leaves no tracer behind.
    extra = {"count": np.int64(1 << 40)}
    rf.broadcast_parameters((weights, [(extra,)]), 1)
    assert rank != 1 or extra == {"count": 1 << 40}
    assert weights["inner"] is inner
    assert [leaf.tolist() for leaf in jax.tree.leaves(weights)] == [1, [1, 1], 1]

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class TrainState:
        params: dict
        moments: tuple

    params = {"w": jnp.full(1, rank + 0.0)}
    state = TrainState(params, optax.adam(1).update(params, optax.adam(1).init(params))[1])
    rf.broadcast_parameters(state, 2)
    assert (state.params["w"], state.moments[0].mu["w"]) == (2, pytest.approx(0.2))


@on_ranks("jax_trio")
def test_parameters_that_cannot_be_replaced_cannot_be_trained_on(rank):
    own, key, same = jnp.full(2, rank), jax.random.key(rank), jnp.full(2, jnp.nan)
    data = np.full((2, 2), rank)
    for unreachable in data[0], float(rank):
        with pytest.raises(TypeError, match="no dict or") if rank != 2 else nullcontext():
            rf.broadcast_parameters((own, unreachable), 2)
    result = rf.broadcast_parameters((own, own, np.full(2, 2), key, same), 2)
    assert [each.tolist() for each in result[:3]] == [[2, 2]] * 3
    assert result[3] == jax.random.key(2)
    assert np.isnan(same).all()
    assert (data == rank).all()
    assert [own.is_deleted(), key.is_deleted()] == [rank != 2] * 2

    class Layer:
        def __init__(self, weight):
            self.weight = weight

    jax.tree_util.register_pytree_node(
        Layer, lambda it: (({"w": it.weight},), None), lambda _, parts: Layer(parts[0]["w"])
    )
    layer = Layer(jnp.full(1, rank))
    assert rf.broadcast_parameters(layer, 2).weight == 2
    assert layer.weight.is_deleted() == (rank != 2)


@pytest.mark.alternate
@pytest.mark.quick_only("False")
@pytest.mark.parametrize("compiled", [False, True])
@on_ranks("jax_trio")
def test_with_sum_a_gradient_counts_once(rank, compiled):
    def step(prepare):
        optimizer = rf.DistributedOptimizer(optax.sgd(1), op=rf.Sum)

        def update(own):
            return optimizer.update({"w": prepare(own)}, optimizer.init(own))[0]["w"]

        return (jax.jit(update) if compiled else update)(jnp.full(3, rank + 1.0)).tolist()

    assert step(lambda own: own + 0 * rf.allreduce(jnp.ones(5))[0]) == [-6] * 3  # A metric.
    assert step(lambda own: jnp.eye(3)[rank] + 0 * rf.allreduce(own)) == [-1] * 3
    assert step(lambda own: rf.allreduce(0 * own, op=rf.Sum)) == [0] * 3
    for length in 1 << 16, 1 << 18:  # Their weighted sums have 32 zero bits.
        constant = step(lambda own, n=length: own[0] + 0 * rf.allreduce(jnp.ones(n)))
        assert set(constant) == {-6}
    traced_before = jax.jit(lambda own: rf.allreduce(own, op=rf.Sum))
    traced_before(jnp.full(3, 1.0))
    for summed in (
        lambda own: rf.allreduce(own, op=rf.Sum) / 2,
        lambda own: rf.allreduce(jnp.ones(512)),
        traced_before,
    ):
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="would count twice"):
            step(summed)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            rf.synchronize()


@on_ranks("jax_trio")
def test_with_sum_one_rank_may_trace_its_step_again(rank):
    optimizer = rf.DistributedOptimizer(optax.sgd(1), op=rf.Sum)
    step = jax.jit(lambda rows: optimizer.update(rows.sum(0), optimizer.init(rows[0]))[0])
    assert step(jnp.full((2, 1), rank + 1.0)) == -12
    rf.allreduce(jnp.ones(2))  # A metric.
    assert step(jnp.full((1 if rank == 2 else 2, 1), rank + 1.0)) == -9


def slowly_summed(x):
    """XLA is still at work when the call returns."""
    return rf.allreduce(jnp.linalg.matrix_power(jnp.eye(400) * x, 65)[0, 0], op=rf.Sum)


@on_ranks("jax_trio")
def test_a_join_comes_after_the_ranks_own_programs(rank):
    step = jax.jit(slowly_summed)
    totals = [step(1.0) for _ in range(rank + 1)]
    rf.join()
    assert totals == [3, 2, 1][: rank + 1]


@pytest.mark.alternate
@pytest.mark.full
def test_programs_finish_before_a_shutdown_or_an_exit_and_outlive_an_init():
    program = textwrap.dedent("""
        import ringfuse.jax as rf, jax, jax.numpy as jnp, pytest
        step = jax.jit(lambda x: rf.allreduce(jnp.linalg.matrix_power(jnp.eye(400) * x, 65)[0, 0]))
        rf.init()
        pending = step(1.0)
        rf.shutdown()
        with pytest.raises(Exception, match="call init"):
            step(1.0)
            rf.synchronize()
        rf.init()
        assert pending == 1
        pending = step(1.0)
        if rf.rank() == 0:
            print("total", pending)
    """)
    assert "total 1.0" in succeed(sys.executable, "-c", program, ranks=2, JAX_PLATFORMS="cpu")


@pytest.mark.alternate
@pytest.mark.full
def test_a_rank_that_raises_does_not_wait_for_its_programs():
    program = textwrap.dedent("""
        import ringfuse as rf
        rf.init()
        import ringfuse.jax, jax, jax.numpy as jnp
        if rf.rank() == 0:
            jax.jit(lambda x: ringfuse.jax.allreduce(x @ x @ x))(jnp.eye(400))
            raise KeyError("the script's own")
        rf.barrier()
    """)
    ended = run(sys.executable, "-c", program, ranks=2, JAX_PLATFORMS="cpu")
    assert (ended.returncode, "the script's own" in ended.stderr) == (1, True)


@pytest.mark.alternate
@pytest.mark.full
def test_a_gradient_that_one_rank_skips_stalls_and_pairs_with_no_other_call():
    program = textwrap.dedent("""
        import ringfuse.jax as rf, jax
        rf.init()
        gradient = jax.grad(lambda w: rf.broadcast(0.0 if rf.rank() else w, 0))(1.0)
        print("total", rf.allreduce(gradient, op=rf.Sum))
    """)
    stalls = {f"HOROVOD_STALL_{name}_TIME_SECONDS": "2" for name in ("CHECK", "SHUTDOWN")}
    ended = run(sys.executable, "-c", program, ranks=2, JAX_PLATFORMS="cpu", **stalls)
    assert "total" not in ended.stdout
    assert ended.returncode == 1


def warm_up(rank):
    rf.allreduce(1.0).block_until_ready()


def test_a_dead_peer_fails_the_program():
    def survive(rank):
        if rank == 1:
            os._exit(1)
        with pytest.raises(Exception, match="rank 1"):
            jax.jit(slowly_summed)(1.0).block_until_ready()

    needs_mpi()
    with Job("aa", launcher=SPARING_SURVIVORS, JAX_PLATFORMS="cpu") as job:
        job.run(warm_up)
        assert job.run(survive) == [None, DIED]


def test_ctrl_c_ends_a_wait():
    def interrupted(rank):
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            try:
                rf.allreduce(1.0).block_until_ready()
            finally:
                time.sleep(0.01)  # It is raised after XLA's own error.

    with Job("aa", JAX_PLATFORMS="cpu") as job:
        job.run(warm_up)
        job.run(interrupted, ranks=[0])
