"""How collectives behave as nodes. One thread runs these graphs, so a fault shows as a hang."""

import sys
import threading
import time
from unittest import mock

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf

import ringfuse as rf
from adapter_support import shared_directory
from jobs import on_ranks
from ringfuse._comm import operations
from ringfuse.tensorflow import _execution
from tensorflow_support import assert_close, draw, evaluate, of_all, v1

in_graphs = pytest.mark.parametrize("mode", ["function", "session"])


def total(value, name=None, **options):
    return hvd.allreduce(value, op=hvd.Sum, name=name, **options)


@in_graphs
@on_ranks("tf_trio")
def test_ranks_may_start_independent_chains_in_any_order(rank, mode):
    def build():
        results = {}
        for chain in np.random.default_rng(rank).permutation(12).tolist():
            first = total(chain + rank, f"first{chain}")
            # With a node that has side effects, which tf.function keeps in the program's order.
            tf.py_function(lambda _: 0, [first], tf.int32)
            results[chain] = total(first, f"second{chain}")
        return results

    assert evaluate(mode, build) == {chain: 3 * (3 * chain + 3) for chain in range(12)}
    assert not _execution._unfinished


@on_ranks("tf_pair")
def test_chains_may_pass_through_variables(rank):
    variables = [tf.Variable(0) for _ in range(6)]

    @tf.function
    def step():
        for chain in [range(6), range(5, -1, -1)][rank]:
            variables[chain].assign(total(chain, f"first{chain}"))
            variables[chain].assign(total(variables[chain], f"second{chain}"))

    step()
    assert list(map(int, variables)) == [4 * chain for chain in range(6)]


@on_ranks("tf_pair")
def test_small_independent_operations_start_in_the_programs_order(rank):
    names = [f"tensor{k}" for k in range(20)]
    with mock.patch.object(operations, "allreduce", wraps=operations.allreduce) as started:
        tf.function(lambda x: [total(x + k, name) * 2 for k, name in enumerate(names)])(tf.ones(2))
    assert [call.args[3] for call in started.call_args_list] == names


@on_ranks("tf_pair")
def test_memory_is_used_again_only_once_its_result_has_gone(rank):
    step = tf.function(lambda x: hvd.grouped_allreduce([x, -x], op=hvd.Sum)[0])

    def address(tensor):
        return np.asarray(memoryview(tensor)).ctypes.data

    kept = [step(tf.fill([5000], k)) for k in range(3)]
    assert [int(tensor[-1]) for tensor in kept] == [0, 2, 4]
    last = address(kept.pop())
    occupying = [np.ones(5000, np.int32) for _ in range(8)]
    assert address(step(tf.constant(occupying[0]))) == last


@on_ranks("tf_pair")
def test_functions_within_a_function_may_come_in_any_order(rank):
    parts = {name: tf.function(lambda x, name=name: total(x, name)) for name in "ab"}
    whole = tf.function(lambda: {n: parts[n](tf.constant(ord(n))) for n in ["ab", "ba"][rank]})
    assert {name: int(value) for name, value in whole().items()} == {"a": 194, "b": 196}


@on_ranks("tf_pair")
def test_one_name_may_be_in_many_calls_and_turns_of_a_loop(rank):
    weight = tf.Variable(1)  # Calls that only read a variable are not otherwise kept in order.
    helper = tf.function(lambda x: total(x * weight, "same"))

    @tf.function
    def whole():
        calls = [helper(tf.constant(k)) for k in range(6)] + [total(7, "same"), total(8, "same")]
        turns = tf.map_fn(total, tf.range(6), parallel_iterations=6)
        return calls, turns

    for late in 0, 1:
        whole.get_concrete_function()
        time.sleep(0.1 * (rank == late))
        calls, turns = whole()
        assert list(map(int, calls)) == [0, 2, 4, 6, 8, 10, 14, 16]
        assert turns.numpy().tolist() == [0, 2, 4, 6, 8, 10]


@on_ranks("tf_pair")
def test_gradients_pass_through_branches_and_loops(rank):
    nested = tf.function(lambda x: total(x))

    @tf.function
    def gradients(x, turns):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            branch = tf.cond(turns > 0, lambda: hvd.allgather(x * x), lambda: x)
            looped = x
            for _ in tf.range(turns):
                looped = nested(total(looped)) / 2
        return tape.gradient(branch, x), tape.gradient(looped, x)

    arguments = tf.constant([rank + 1.0]), tf.constant(3)
    gradients.get_concrete_function(*arguments)
    for late in 0, 1:
        time.sleep(0.1 * (rank == late))
        assert_close(gradients(*arguments), [np.array([2.0 * (rank + 1)]), np.array([8.0])])


@on_ranks("tf_pair")
def test_names_pair_across_scopes_traces_and_modes(rank):
    def scoped():
        with tf.name_scope(f"rank{rank}"):
            return total(1, "inner/x", ignore_name_scope=True)

    assert evaluate("function", scoped) == 2
    assert evaluate(["eager", "session"][rank], lambda: total(2, "x")) == 4
    unnamed = tf.function(lambda x, _: total(x))
    for retrace in range(3 * rank):  # One rank traces more often than the other.
        unnamed.get_concrete_function(tf.constant(0), retrace)
    assert unnamed(tf.constant(3), 9) == 6
    if rank == 0:
        assert evaluate("function", lambda: total(4.0, "mixed")) == 8
    else:
        assert rf.allreduce(np.float32(4), name="mixed", op=rf.Sum) == 8


@pytest.mark.parametrize("count", [1, 1000])  # A constant, and a placeholder.
@on_ranks("tf_pair")
def test_captured_tensors_pair_however_many_tensors_a_rank_has_made(rank, count):
    for _ in range(1 + rank):
        ones, twos = tf.ones(count), tf.fill([count], 2.0)

    def step():
        inner = tf.function(lambda: hvd.allreduce(ones, op=hvd.Sum))
        return hvd.allreduce(ones, op=hvd.Sum), hvd.allreduce(twos, op=hvd.Sum), inner()

    assert [set(each) for each in evaluate("function", step)] == [{2}, {4}, {2}]


@on_ranks("tf_pair")
def test_an_unused_result_is_still_sent_and_facts_are_read_late(rank):
    @tf.function
    def step():
        result = total(1, "perhaps_unused")
        return result if rank == 0 else hvd.size_op(1) * 0 + hvd.process_set_included_op(1)

    step.get_concrete_function()
    second = hvd.add_process_set([1])
    assert step() == [2, 1][rank]
    hvd.remove_process_set(second)


@on_ranks("tf_pair")
def test_join_comes_between_a_functions_collectives(rank):
    @tf.function
    def epoch(steps):
        count = 0
        for _ in tf.range(steps):
            count += total(1, "step")
        return count, hvd.join(), total(1, "afterwards")

    assert list(map(int, epoch(tf.constant(2 + 3 * rank)))) == [[4, 7][rank], 1, 2]


@on_ranks("tf_pair")
def test_a_step_that_fails_elsewhere_leaves_the_next_one_sound(rank):
    @tf.function
    def step(x, fails):
        result = total(x, "survivor")
        slow = tf.py_function(lambda: time.sleep(0.05) or 0, [], tf.int32)
        tf.debugging.Assert(tf.logical_not(fails) | (slow > 0), ["on purpose"])
        return result

    step.get_concrete_function(tf.constant(0), tf.constant(False))
    if rank == 0:
        with pytest.raises(tf.errors.InvalidArgumentError, match="on purpose"):
            step(tf.constant(1), tf.constant(True))
    rf.barrier()
    if rank == 1:
        assert step(tf.constant(1), tf.constant(False)) == 2
    rf.barrier()
    time.sleep(0.1 * rank)
    assert step(tf.constant(5), tf.constant(False)) == 10


@on_ranks("tf_pair")
def test_a_name_in_flight_is_an_invalid_argument(rank):
    if rank == 0:
        handle = rf.allreduce_async(np.int32(1), name="taken", op=rf.Sum)
        for mode in "eager", "function":
            with pytest.raises(tf.errors.InvalidArgumentError, match="same name as another tensor"):
                evaluate(mode, lambda: total(1, "taken"))
    rf.barrier()
    assert (total(1, "taken") if rank else rf.synchronize(handle)) == 2
    for _ in range(2 * rank):  # The refused calls kept their places.
        with pytest.raises(tf.errors.FailedPreconditionError, match="rank 0 has one that was ref"):
            total(1, "taken")


@on_ranks("tf_pair")
def test_threads_may_run_functions_at_once(rank):
    results = {}

    def work(k):
        function = tf.function(lambda x: total(x, f"thread{k}"))
        results[k] = [int(function(tf.constant(k + turn))) for turn in range(20)]

    threads = [threading.Thread(target=work, args=[k]) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {k: [2 * (k + turn) for turn in range(20)] for k in range(4)}


@on_ranks("tf_pair")
def test_xla_is_refused_with_the_reason(rank):
    for collective in lambda: total(1.0), hvd.size_op:
        with pytest.raises(NotImplementedError, match=r"XLA cannot compile.*jit_compile=False"):
            tf.function(collective, jit_compile=True)()
    inner = tf.function(lambda x: x + 1, jit_compile=True)
    assert tf.function(lambda: total(inner(1)))() == 4


@pytest.mark.parametrize("mode", ["eager", "function"])
@on_ranks("tf_trio")
def test_variables_are_broadcast(rank, mode):
    def variables(rank):
        return [draw(rank, 40, 3), draw(rank, 2, dtype="int64"), rank == 1, np.float32(rank)]

    first, second = ([tf.Variable(value) for value in variables(rank)] for _ in range(2))

    def build():
        hvd.broadcast_variables(iter(first), 1, inplace=True)
        hvd.broadcast_variables([], 0)
        return hvd.broadcast_(second, 2, name="second")

    assert_close(evaluate(mode, build), variables(2))
    assert_close([first, second], [variables(1), variables(2)])
    assert_close(hvd.allreduce(tf.Variable(draw(rank, 2))), of_all(2).mean(0))
    with pytest.raises(ValueError, match="list of variables, not of"):
        hvd.broadcast_variables([tf.ones(1)], 0)
    with pytest.raises(RuntimeError, match="needs a v1 graph"):
        hvd.broadcast_global_variables(0)


@on_ranks("tf_pair")
def test_v1_variables_hooks_and_objects(rank):
    with tf.Graph().as_default():
        kinds = [v1.Variable(rank + 1, use_resource=resource) for resource in (True, False)]
        with pytest.raises(ValueError, match="resource"):
            hvd.broadcast_(kinds, 0)
        initialize, from_0 = v1.global_variables_initializer(), hvd.broadcast_global_variables(0)
        hooks = [hvd.BroadcastGlobalVariablesHook(1)]
        with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
            assert session.run(kinds) == [2, 2]
            session.run(initialize)
            session.run(from_0)
            assert session.run(kinds) == [1, 1]
            assert hvd.broadcast_object_fn(1, session)({"rank": rank}) == {"rank": 1}
            assert hvd.allgather_object(rank, session, "ranks") == [0, 1]


@on_ranks("tf_pair")
def test_the_timeline_has_horovods_names(rank):
    with shared_directory() as directory:
        hvd.start_timeline(str(directory / "timeline.json"))
        tf.function(lambda loss: hvd.allreduce(loss))(tf.constant(1.0))
        hvd.stop_timeline()
        rf.barrier()
        assert "allreduce.HorovodAllreduce_loss_0" in (directory / "timeline.json").read_text()


@on_ranks("tf_pair")
def test_a_shutdown_fails_graphs_that_wait(rank):
    step = tf.function(lambda: total(1)).get_concrete_function()
    if rank == 0:
        with pytest.raises(tf.errors.UnknownError, match="has been shut down"):
            step()
        with pytest.raises(tf.errors.UnknownError, match="has been shut down"):
            total(1)
    time.sleep(0.1 * rank)
    hvd.shutdown()
    for call in step, lambda: total(1), tf.function(hvd.rank_op):
        with pytest.raises(tf.errors.FailedPreconditionError, match="has not been initialized"):
            call()
    assert hvd.process_set_included_op() == -1
    hvd.init()
    assert step() == 2
    assert "torch" not in sys.modules


@on_ranks("tf_pair")
def test_a_later_trace_may_be_the_first_with_a_collective_or_an_accumulator(rank):
    weight, plain = tf.Variable(0.0), tf.keras.optimizers.SGD(1.0)
    plain.build([weight])
    optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)

    @tf.function
    def step(communicate):
        if communicate:
            optimizer.apply_gradients([(tf.constant(1.0 + rank), weight)])
            return total(1, "only_in_a_later_trace")
        return tf.constant(0)

    assert [int(step(each)) for each in (False, True, True)] == [0, 2, 2]
    assert float(weight) == -3
