"""The debugger on Keras 3, tf-keras and tapes. The oracle is the same training with no debugger."""

import contextlib
import json
import pickle
import sys

import numpy as np
import pytest
import smdebug.tensorflow as smd
import tensorflow as tf
from smdebug import modes

import tensorflow_debug_script as script
from debugger_support import assert_saved, config_of
from jobs import RINGFUSE, SCRIPTS, on_ranks, run
from ringfuse.debugger import _format, _tensors

EVERY_STEP = smd.SaveConfig(save_interval=1)
TRACES = {"eager": lambda function: function, "graph": tf.function}


@contextlib.contextmanager
def hooked(folder, **options):
    """Each rank has a run of its own."""
    options = {"save_config": EVERY_STEP, "save_all": True, "include_workers": "all", **options}
    with contextlib.closing(smd.KerasHook(folder, **options)) as hook:
        yield hook


def opened(folder):
    """Once both ranks have closed their hooks."""
    import ringfuse

    ringfuse.barrier()
    return smd.create_trial(folder)


def gradients_in(seen):
    return {key: value for key, value in seen.items() if key[0].startswith("gradients/")}


@pytest.mark.parametrize("trace", TRACES)
@on_ranks("tf_keras_job")
def test_a_tape_saves_the_frameworks_own_values_and_changes_none(rank, tmp_path, trace):
    expected = script.loop(TRACES[trace])
    with hooked(tmp_path) as hook:
        again = script.loop(TRACES[trace], hook.wrap_tape, lambda v: hook.save_scalar("own", v))
    np.testing.assert_equal(again, expected)
    trial = opened(tmp_path)
    assert_saved(trial, expected, worker=f"worker_{rank}")
    assert_saved(trial, {("scalar/own", step): [expected["loss", step]] for step in range(3)})
    assert (trial.steps(modes.TRAIN), trial.steps(modes.EVAL)) == ([0, 1, 2], [0])
    assert (trial.workers(), trial.loaded_all_steps) == (["worker_0", "worker_1"], True)


@on_ranks("tf_keras_job")
def test_fit_saves_the_frameworks_own_values_and_changes_none(rank, tmp_path):
    expected, of_loop = script.fit(), script.loop()
    with hooked(tmp_path) as hook:
        np.testing.assert_equal(script.fit(hook), expected)
    trial = opened(tmp_path)
    assert_saved(trial, expected | gradients_in(of_loop))
    assert trial.tensor_names(collection="metrics") == ["accuracy", "val_accuracy"]
    assert (trial.steps(modes.TRAIN), trial.steps(modes.EVAL)) == ([0, 1, 2], [0])
    # Keras logs a running mean, and the rules need each batch's own.
    losses = trial._run.workers[rank].losses["loss", modes.TRAIN].values
    np.testing.assert_allclose(losses, [of_loop["loss", step] for step in range(3)], 1e-5)


@on_ranks("tf_pair")
def test_reductions_and_the_schedule_hold_in_a_graph(rank, tmp_path):
    options = {
        "reduction_config": smd.ReductionConfig(norms=["l2"]),
        "save_config": smd.SaveConfig(save_interval=2),
        "include_collections": ["gradients"],
    }
    with hooked(tmp_path, save_all=False, include_workers="one", **options) as hook:
        seen = script.loop(wrap_tape=hook.wrap_tape)
    trial, name = opened(tmp_path), "gradients/last/kernelGrad"
    assert (trial.workers(), trial.tensor(name).steps()) == (["worker_0"], [0, 2])
    assert trial.tensor(name).reduction_value(2, "l2") == pytest.approx(
        np.linalg.norm(seen[name, 2])
    )
    kernel = _format.STATISTICS.unpack(_tensors.statistics_of(value := tf.constant(seen[name, 2])))
    assert _tensors._TensorFlow().statistics(value) == pytest.approx(kernel, 1e-4, 1e-6)


@on_ranks("tf_keras_job")
def test_a_model_that_is_watched_can_be_saved_and_exported(rank, tmp_path):
    model, loss_of, inputs, labels = script.make()
    model.compile("sgd", loss_of)
    with hooked(tmp_path / "run") as hook:
        model.fit(inputs[0], labels[0], verbose=0, callbacks=[hook])
        model.save(tmp_path / f"{rank}.keras")
        model.export(str(tmp_path / str(rank)))
    expected = model(inputs[0])
    np.testing.assert_array_equal(
        tf.keras.models.load_model(tmp_path / f"{rank}.keras")(inputs[0]), expected
    )
    exported = tf.saved_model.load(tmp_path / str(rank))
    np.testing.assert_allclose(exported.serve(inputs[0]), expected, 1e-5)
    assert b"PyFunc" not in (tmp_path / f"{rank}/saved_model.pb").read_bytes()


def test_a_script_that_never_mentions_it_is_captured(tmp_path, tf_pair):
    (tmp_path / "config").write_text(json.dumps(config_of(save_interval="1", save_all="true")))
    launch = RINGFUSE, "run", "-np", 1, "--debug", "run", "--debug-config", "config"
    program = sys.executable, SCRIPTS / "tensorflow_debug_script.py", "seen"
    ended = run(*launch, *program, cwd=tmp_path, TF_ENABLE_ONEDNN_OPTS="0", CUDA_VISIBLE_DEVICES="")
    assert ended.returncode == 0, ended.stderr
    assert ended.stderr.count("are not saved inside XLA") == 1
    of_loop, of_fit = pickle.loads((tmp_path / "seen").read_bytes())
    [expected] = tf_pair.run(lambda rank: (script.loop(), script.fit()), [0])
    np.testing.assert_equal((of_loop, of_fit), expected)
    later = of_fit | gradients_in(of_loop)
    trial = smd.create_trial(tmp_path / "run")
    assert_saved(trial, of_loop | {(name, step + 4): v for (name, step), v in later.items()})
