"""`ringfuse.jax`'s collectives, against the same sums over all ranks' values in one process."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ringfuse
import ringfuse.jax as rf
from adapter_support import assert_keeps_place
from jobs import on_ranks

RANKS = 3
EVERYONE = np.random.default_rng(0).uniform(-2, 2, (RANKS, 6, 2)).astype("f4")
EVERYONE[:2, 0, 0], EVERYONE[1, 1, 1] = 3, 0  # A tie for Max, and a zero for Product.
WEIGHTS = np.cos(np.arange(RANKS * 36, dtype="f4")).reshape(RANKS, 18, 2)


def to_all(result):
    return jnp.stack([result] * RANKS)


def shares(result):
    return result.reshape(RANKS, -1, 2)


SCALES = {"prescale_factor": -0.5, "postscale_factor": 3}
# Each call, and all ranks' outputs from all ranks' inputs.
CASES = {
    "average": (rf.allreduce, lambda x: to_all(x.mean(0))),
    "sum": (lambda x: rf.allreduce(x, op=rf.Sum, **SCALES), lambda x: to_all(-1.5 * x.sum(0))),
    "max": (lambda x: rf.allreduce(x, op=rf.Max), lambda x: to_all(x.max(0))),
    "min": (lambda x: rf.allreduce(x, op=rf.Min, **SCALES), lambda x: to_all(-1.5 * x.max(0))),
    "product": (
        lambda x: rf.allreduce(x, op=rf.Product, **SCALES),
        lambda x: to_all(3 * (-0.5 * x).prod(0)),
    ),
    "broadcast": (lambda x: rf.broadcast(x, 1), lambda x: to_all(x[1])),
    "allgather": (rf.allgather, lambda x: to_all(x.reshape(-1, 2))),
    "reducescatter": (lambda x: rf.reducescatter(x, **SCALES), lambda x: shares(-1.5 * x.mean(0))),
    "scattered max": (lambda x: rf.reducescatter(x, op=rf.Max), lambda x: shares(x.max(0))),
    "alltoall": (rf.alltoall, lambda x: shares(x.reshape(RANKS, RANKS, -1).swapaxes(0, 1))),
}
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


@pytest.mark.alternate
@pytest.mark.quick_only("average", "broadcast", "allgather", "reducescatter", "alltoall")
@pytest.mark.parametrize("case", CASES)
@on_ranks("jax_trio")
def test_values_eagerly_and_under_jit_vmap_and_scan(rank, case):
    call, oracle = CASES[case]
    assert_close(call(EVERYONE[rank]), oracle(EVERYONE)[rank])
    assert_close(jax.jit(call)(EVERYONE[rank]), oracle(EVERYONE)[rank])
    batch = np.stack([EVERYONE, EVERYONE[::-1] + 1])
    expected = np.stack([oracle(each)[rank] for each in batch])
    # Each rank maps over another axis.
    assert_close(jax.vmap(call, rank)(np.moveaxis(batch[:, rank], 0, rank)), expected)
    assert_close(jax.lax.scan(lambda _, x: (None, call(x)), None, batch[:, rank])[1], expected)


@pytest.mark.quick_only("max", "product", "broadcast", "allgather", "reducescatter", "alltoall")
@pytest.mark.alternate
@pytest.mark.parametrize("case", CASES)
@on_ranks("jax_trio")
def test_derivatives_are_those_of_the_sum_of_all_ranks_losses(rank, case):
    def loss(function, weights):
        return lambda x: jnp.sum(jnp.sin(y := function(x)) * weights[..., : y.shape[-2], :])

    def squared_slope(function):
        return lambda x: jnp.sum(jax.grad(function)(x) ** 2)

    call, oracle = CASES[case]
    own, total = loss(call, WEIGHTS[rank]), loss(oracle, WEIGHTS)
    expected = jax.jit(jax.grad(total))(EVERYONE)[rank]
    assert_close(jax.grad(own)(EVERYONE[rank]), expected)
    assert_close(jax.jit(jax.grad(jax.checkpoint(own)))(EVERYONE[rank]), expected)
    assert_close(
        jax.jvp(call, [EVERYONE[rank]], [WEIGHTS[rank, :6]])[1],
        jax.jvp(oracle, [EVERYONE], [WEIGHTS[:, :6]])[1][rank],
    )
    second = jax.jit(jax.grad(squared_slope(own)))(EVERYONE[rank])
    assert_close(second, jax.jit(jax.grad(squared_slope(total)))(EVERYONE)[rank], rtol=1e-3)


@on_ranks("jax_trio")
def test_a_gradient_passes_through_a_scan_and_reaches_a_rank_that_ignores_the_result(rank):
    def through(reduce, x):
        return jax.lax.scan(lambda y, _: (jnp.sin(reduce(y)) * x, None), x, length=3)[0]

    own = jax.grad(
        lambda x: through(rf.allreduce, x).sum() if rank else 0 * through(rf.allreduce, x).sum()
    )
    total = jax.grad(lambda x: through(lambda y: to_all(y.mean(0)), x)[1:].sum())
    assert_close(own(EVERYONE[rank]), total(EVERYONE)[rank])

    def loss(x):
        average = rf.allreduce(x)
        return average.sum() if rank else x.sum()

    assert_close(jax.jit(jax.grad(loss))(1.0), 2 / 3 + (rank == 0))


@on_ranks("jax_trio")
def test_a_tree_is_one_operation_and_keeps_its_structure_and_dtypes(rank):
    dtypes = "int8", "uint32", "float16", "bfloat16", "float32", "complex64"
    tree = {name: jnp.full(3, rank + 1, name) for name in dtypes}
    same = tree["float32"]
    tree["others"] = [None, (same, same), jnp.zeros((0, 2)), 1.0 + rank]
    summed = functools.partial(rf.allreduce, op=rf.Sum)
    assert jax.jit(summed).lower(tree).as_text().count("@ringfuse_collective") == 1
    for total in summed(tree), jax.jit(summed)(tree):
        assert jax.tree.structure(total) == jax.tree.structure(tree)
        for got, given in zip(jax.tree.leaves(total), map(jnp.asarray, jax.tree.leaves(tree))):
            np.testing.assert_array_equal(got, jnp.full_like(given, 6), strict=True)
    np.testing.assert_array_equal(same, rank + 1)
    assert rf.allreduce({}) == {}
    by_integer = jax.grad(lambda n, x: n * x, (0, 1), allow_int=True)(rank, 1.0)
    assert rf.allreduce(by_integer)[1] == 1


@on_ranks("jax_trio")
def test_broadcast_parameters_takes_keys_flags_and_narrow_floats(rank):
    def state_on(rank):
        return jax.random.key(rank), np.array([rank == 2]), jnp.full(2, rank, jnp.float8_e4m3fn)

    replaced = rf.broadcast_parameters(tuple(map(jnp.asarray, state_on(rank))), 2)
    for got, expected in zip((*replaced, *rf.broadcast(state_on(rank), 2)), 2 * state_on(2)):
        assert got.dtype == expected.dtype
        assert (got == expected).all()


@on_ranks("jax_trio")
def test_calls_keep_their_order_whatever_each_rank_computes_around_them(rank):
    @jax.jit
    def step(first, second):
        slow = jnp.linalg.matrix_power(jnp.eye(200) + 0 * first, 9)[0, 0]
        first, second = (first * slow, second) if rank == 0 else (first, second * slow)
        return rf.allreduce(first), rf.allreduce(second)

    for turn in range(20):
        pending = step(1.0 + rank, 10.0 + rank)
        if rank == 0:
            jax.block_until_ready(pending)  # The others' programs may still be running.
        assert ringfuse.allreduce(np.array(turn)) == turn
        assert pending == (2, 11)


@on_ranks("jax_trio")
def test_a_process_set(rank):
    ends = rf.add_process_set([0, 2])
    gather = jax.jit(lambda x: rf.allgather(x, process_set=ends))
    if rank == 1:
        with pytest.raises(ValueError, match="not a member"):
            gather(np.ones(1))
    else:
        assert gather(np.array([rank])).tolist() == [0, 2]
        assert jax.grad(lambda x: rf.broadcast(x, 2, process_set=ends))(1.0) == rank
    rf.remove_process_set(ends)
    others = rf.add_process_set([0, 1])  # It gets the same id.
    if rank == 0:
        with pytest.raises(Exception, match="has been removed"):  # noqa: PT012
            try:
                gather(np.array([rank]))
            finally:
                rf.synchronize()
    rf.remove_process_set(others)


@pytest.mark.skipif(os.environ.get("RINGFUSE_TEST_DEVICE") == "cuda", reason="int8 is for CPUs")
@on_ranks("jax_trio")
def test_compression(rank):
    average = rf.allreduce(EVERYONE[rank], compression=rf.Compression.int8)
    assert 1e-4 < np.abs(average - EVERYONE.mean(0)).max() < 3 / 127


@on_ranks("jax_trio")
def test_bad_arguments_are_refused_while_tracing(rank):
    adasum = functools.partial(rf.allreduce, op=rf.Adasum)
    for kind, cause, call in [
        (ValueError, "not a scalar", lambda: rf.allgather(1.0)),
        (ValueError, "4 rows equally among 3 ranks", lambda: rf.alltoall(np.ones(4))),
        (ValueError, "4 rows equally among 3 ranks", lambda: rf.reducescatter(np.ones(4))),
        (ValueError, "must be Average", lambda: rf.allreduce(1.0, op=9)),
        (TypeError, "dtype int4", lambda: rf.allreduce(jnp.ones(1, jnp.int4))),
        (NotImplementedError, "one vector", lambda: jax.vmap(adasum)(np.ones((2, 2)))),
        (TypeError, "name must be a string", lambda: rf.allreduce(1.0, name=3)),
        (
            NotImplementedError,
            "no gradient",
            lambda: jax.grad(adasum)(1.0),
        ),
    ]:
        with pytest.raises(kind, match=cause):
            jax.eval_shape(call)


@pytest.mark.parametrize("kind", ["allreduce", "allgather"])
@on_ranks("jax_trio")
def test_an_eager_call_that_one_rank_refuses_keeps_its_place(rank, kind):
    def call(x, bad):
        try:
            return getattr(rf, kind)([x, "text" if bad else x])[0]
        finally:
            rf.synchronize()

    assert_keeps_place(call, jnp.asarray)


@pytest.mark.parametrize("size", [1, 400], ids=["on the calling thread", "in the background"])
@on_ranks("jax_trio")
def test_a_mismatch_reaches_python_and_the_job_goes_on(rank, size):
    def step():
        jax.jit(lambda x: rf.allreduce(x @ x @ x))(jnp.eye(size + rank))
        rf.synchronize()

    with pytest.raises(jax.errors.JaxRuntimeError, match="Mismatched"):
        step()
    assert rf.allreduce(1.0 * rank) == 1
