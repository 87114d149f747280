"""The elastic states of Keras and TensorFlow."""

from types import SimpleNamespace

import pytest

from elastic_support import ElasticJob
from jobs import SCRIPTS, on_ranks

FLAGS = "-np 2 --min-np 1 --blacklist-cooldown-range 1 1"
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "CUDA_VISIBLE_DEVICES": "", "KERAS_BACKEND": "tensorflow"}
KINDS = {"keras": {}, "tf-keras": {"TF_USE_LEGACY_KERAS": "1"}, "torch": {"KERAS_BACKEND": "torch"}}
SLOW = ["keras model", "keras variables", "tf-keras fit", "tf-keras model", "torch fit"]


@pytest.mark.quick_only("keras fit")
@pytest.mark.parametrize("case", ["keras fit", *SLOW])
def test_training_across_a_death_and_a_growth_matches_one_process(tmp_path, case):
    kind, way = case.split()
    script = SCRIPTS / "elastic_keras_script.py"
    with ElasticJob(tmp_path, FLAGS, script, way, **{**QUIET, **KINDS[kind]}) as job:
        first, second = job.finish()
    alone = [event.step for event in job.events("step") if event.size == 1]
    assert alone == [2, 3, 4, 5, 6]  # From the last commit.
    assert first.weights == second.weights
    assert first.weights == pytest.approx(first.expected, abs=1e-5)


@pytest.mark.full
def test_a_function_that_was_traced_before_a_reset_is_right_or_fails(tmp_path):
    script = SCRIPTS / "elastic_traced_script.py"
    with ElasticJob(tmp_path, "-np 3 --min-np 2", script, **QUIET) as job:
        first, second = job.finish()
    # Of a local variable, a broadcast from rank 0, a reducescatter and an allgather.
    assert [first.gradients, second.gradients] == [[3, 1, 2, 0], [3, 0, 2, 1]]
    assert "traced when size() was 3, and an elastic reset has changed that" in first.traced


@pytest.fixture(params=["tf_pair", "keras_torch_pair", "tf_keras_pair"])
def elastic_job(request):
    return request.getfixturevalue(request.param)


@on_ranks("keras_jax_pair")
def test_a_keras_state_is_refused_on_jax(rank):
    from keras_support import hvd, small_model

    with pytest.raises(NotImplementedError, match="does not work on JAX"):
        hvd.elastic.KerasState(small_model())


@on_ranks("elastic_job")
def test_a_keras_state_syncs_and_restores_the_weights_the_moments_and_the_rate(rank):
    from keras_support import fit_on_ranks, hvd, keras, small_model, state_of, to_numpy

    def values():
        arrays = *model.get_weights(), *state_of(optimizer), to_numpy(optimizer.learning_rate)
        return [array.tolist() for array in arrays], state.epoch

    optimizer = keras.optimizers.Adam(0.01 * (1 + rank))
    model = fit_on_ranks(small_model(rank), optimizer)
    state = hvd.elastic.KerasState(model, epoch=rank)
    of_root = hvd.broadcast_object(values())
    state.sync()
    assert values() == of_root
    for _ in range(2):
        optimizer.learning_rate, state.epoch = 0.5, 9
        fit_on_ranks(model, None)
        state.restore()
        assert values() == of_root
    average = small_model(rank)
    state = hvd.elastic.KerasState(model, averages=[average])
    state.sync()
    average.set_weights([0 * each for each in average.get_weights()])
    state.restore()
    assert state.averages[0] is average
    assert average.get_weights()[0].tolist() == small_model(0).get_weights()[0].tolist()
    with pytest.raises(ValueError, match="must be built"):
        hvd.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))


@on_ranks("tf_pair")
def test_a_state_of_variables_works_eagerly_and_in_a_v1_graph(rank):
    import horovod.tensorflow as hvd
    import tensorflow as tf

    def check(state, variable, run):
        state.sync()
        assert (run(variable.read_value()), state.batch) == (5, 0)
        run(variable.assign_add(1.0))
        state.commit()
        run(variable.assign_add(1.0))
        state.restore()
        assert run(variable.read_value()) == 6

    variable = tf.Variable(5.0 + rank)
    check(hvd.elastic.TensorFlowState([variable], batch=rank), variable, float)
    check(
        hvd.elastic.TensorFlowState([], batch=rank, step=(step := tf.Variable(5.0 + rank))),
        step,
        float,
    )
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run((variable := tf.compat.v1.Variable(5.0 + rank)).initializer)
        check(hvd.elastic.TensorFlowState(batch=rank), variable, session.run)


@on_ranks("elastic_job")
def test_no_commit_leaves_an_epoch_with_no_batch_to_resume(rank):
    from keras_support import fit_on_ranks, hvd, sgd, small_model

    commits = []
    state = SimpleNamespace(
        batch=2, epoch=0, commit=lambda: commits.append((state.epoch, state.batch))
    )
    kinds = "CommitStateCallback", "UpdateBatchStateCallback", "UpdateEpochStateCallback"
    callbacks = [getattr(hvd.elastic, kind)(state) for kind in kinds]  # Their order is mended.
    fit_on_ranks(small_model(), hvd.DistributedOptimizer(sgd()), callbacks, 2)
    assert commits == [(0, 3), (0, 4), (0, 5), *((1, batch) for batch in range(6)), (2, 0)]
