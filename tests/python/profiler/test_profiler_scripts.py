"""What works without the profiler works with it."""

import sys
import textwrap

import pytest

from profiler_support import events, profile

LONG = {"StartStep": 1, "NumSteps": 10**6}


def succeeds(tmp_path, script, **windows):
    (path := tmp_path / "script.py").write_text(textwrap.dedent(script))
    folder, config = tmp_path / "run", {"ProfilingParameters": windows}
    profile(folder, sys.executable, path, folder, ranks=1, config=config, CUDA_VISIBLE_DEVICES="")
    return folder


def test_torch_profiles_and_exports_as_it_would_alone(tmp_path):
    script = """
        import cProfile, pstats, sys, torch
        model = torch.nn.Linear(2, 2)
        def step():
            model(torch.ones(1, 2)).sum().backward()
        def products(profile):
            return sum(e.count for e in profile.key_averages() if e.key == "aten::addmm")
        step(), step()
        with cProfile.Profile() as own, torch.profiler.profile() as profile:
            for _ in range(5):
                step()
        assert products(profile) == 5
        stats = pstats.Stats(own).stats
        assert any(name == "forward" for _, _, name in stats)
        if sys.version_info < (3, 12):  # From then on cProfile miscounts beside any other thread.
            assert [v[0] for k, v in stats.items() if k[2] == "step"] == [5]
        torch.export.export(model, (torch.ones(1, 2),), strict=True)
    """
    window = {"StartStep": 1, "NumSteps": 3}
    folder = succeeds(
        tmp_path, script, DetailedProfilingConfig=window, PythonProfilingConfig=window
    )
    assert [each.event_name for each in events(folder, "operator")].count("aten::addmm") == 1


@pytest.mark.full
def test_no_window_opens_while_the_scripts_profiler_warms_up(tmp_path):
    script = """
        import torch
        model, schedule = torch.nn.Linear(2, 2), torch.profiler.schedule(wait=0, warmup=2, active=3)
        with torch.profiler.profile(schedule=schedule) as profile:
            for step in range(5):
                model(torch.ones(1, 2)).sum().backward()
                if step < 4:
                    profile.step()
        assert sum(e.count for e in profile.key_averages() if e.key == "aten::addmm") == 3
    """
    assert not events(succeeds(tmp_path, script, DetailedProfilingConfig=LONG), "operator")


def test_tensorflow_profiles_and_compiles_as_it_would_alone(tmp_path):
    script = """
        import sys, keras, tensorflow as tf
        weight = tf.Variable(3.0)
        @tf.function
        def slope(function):
            with tf.GradientTape() as tape:
                y = weight * function
            return tape.gradient(y, weight)
        class Model(keras.Model):
            def call(self, x, original):
                return x + original
        two = tf.constant(2.0)
        for _ in range(3):
            slope(function=two)
        with tf.profiler.experimental.Profile(sys.argv[1] + ".own"):
            assert Model()(two, original=two) == 4
        assert tf.function(lambda x: slope(function=x), jit_compile=True)(two) == 2
    """
    assert events(succeeds(tmp_path, script, DetailedProfilingConfig=LONG), "operator")


def test_disabling_the_profiler_closes_its_windows(tmp_path):
    script = """
        import glob, sys, time, ringfuse as rf
        def step():
            with rf.span("data"): pass
            with rf.span("forward"): time.sleep(0.01)
        rf.init(), step(), step()
        with open(sys.argv[1] + ".json", "w") as file:
            file.write('{"DisableProfiler": true}')
        for _ in range(1000):
            step()
            if glob.glob(sys.argv[1] + "/framework/*/cprofile/*/*/python_stats"):
                sys.exit()
        sys.exit("cProfile still runs")
    """
    succeeds(tmp_path, script, PythonProfilingConfig=LONG)


@pytest.mark.full
def test_a_worker_forked_in_a_window_does_not_record_for_ever(tmp_path):
    script = """
        import psutil, torch
        def growth(_):
            one, before = torch.ones(1), psutil.Process().memory_info().rss
            for _ in range(200_000):
                one.neg_()
            return psutil.Process().memory_info().rss - before
        [grown] = torch.utils.data.DataLoader([0], collate_fn=growth, num_workers=1)
        assert grown < 10e6, grown
    """
    succeeds(tmp_path, script, DetailedProfilingConfig={"StartStep": 0})
