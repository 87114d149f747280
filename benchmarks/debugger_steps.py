"""Times the examples' training steps under the debugger, as `ringfuse run --debug` sets it up.

mpirun -np 2 python benchmarks/debugger_steps.py torch|tensorflow

A machine's speed drifts by far more than 1%, so single steps alternate, and each is compared with
its plain neighbours. A median hides what happens only every 100 or 500 steps, so those steps are
timed on their own, writing included, and their share is added.
"""

import contextlib
import copy
import functools
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch.nn.modules import module

from racing import report
from ringfuse._base.environment import DEBUG_VARIABLE
from ringfuse._capture.torch import listeners
from ringfuse._comm import operations
from ringfuse.debugger import _config, create_trial
from ringfuse.debugger._record import automatic, sessions
from training_steps import trainer

EXAMPLES = Path(__file__).parent.parent / "examples"
BATCH, SAVE_INTERVAL, DIVERGENCE_INTERVAL = 64, 500, 100
CASES = {
    "ordinary": {},
    "saving": {"save_interval": "1"},
    "comparing": {"divergence_interval": "1"},
    "reductions": {"save_interval": "1", "reductions": "min,max,mean,std,abs_mean,l2_norm"},
}
TURNS = {"ordinary": 600, "saving": 30, "comparing": 30, "reductions": 150, "control": 300}
# All the ways in which a session is reached.
LISTS = sessions.running, operations.watchers, listeners
DICTS = module._global_forward_hooks, module._global_forward_pre_hooks


class Contestant:
    """A step with a session of its own, or with none. It is in force only inside `with`."""

    def __init__(self, folder, case, frameworks, make_step):
        self._flushes, self.recorder = bool(CASES.get(case)), None
        if case in CASES:
            config = _config.for_runner({"HookParameters": CASES[case]}, f"{folder}/{case}")
            os.environ[DEBUG_VARIABLE] = config
            self.recorder = sessions.begin(_config.parse(_config.from_runner())).recorder
            for name in frameworks:
                automatic.on_import(name)
            del os.environ[DEBUG_VARIABLE]
        self._step = make_step()
        for _ in range(5):
            self._step()
        self._lists, self._dicts = (list(map(copy.copy, each)) for each in (LISTS, DICTS))
        self.__exit__()

    def __enter__(self):
        for registry, own in zip(LISTS, self._lists):
            registry.extend(own)
        for registry, own in zip(DICTS, self._dicts):
            registry.update(own)

    def __exit__(self, *_):
        for registry in (*LISTS, *DICTS):
            registry.clear()

    def seconds(self):
        with self:
            start = time.perf_counter()
            self._step()
            if self._flushes:
                self.recorder.flush()
            hvd.barrier()
            return time.perf_counter() - start


def on_torch():
    model = runpy.run_path(str(EXAMPLES / "fashion_mnist_horovod.py"))["make_model"]()
    step = trainer(model, (BATCH, 1, 28, 28), distributed=True)
    return ["torch"], lambda: step


def on_tensorflow():
    import horovod.tensorflow
    import tensorflow as tf

    import tensorflow_step

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    _, step = tensorflow_step.trainer(horovod.tensorflow.DistributedGradientTape)
    random = np.random.default_rng(hvd.rank())
    images = tf.constant(random.uniform(0, 255, (BATCH, 28, 28, 1)), tf.float32)
    labels = tf.constant(random.integers(10, size=BATCH))
    return ["tensorflow", "keras"], lambda: functools.partial(tf.function(step), images, labels)


def main():
    torch.set_num_threads(1)
    hvd.init()
    setting = {"torch": on_torch, "tensorflow": on_tensorflow}[sys.argv[1]]()
    with tempfile.TemporaryDirectory() as own:
        folder = hvd.broadcast_object(own)
        every = {case: Contestant(folder, case, *setting) for case in ("off", *TURNS)}
        plain, ratios = [every["off"].seconds()], {case: [] for case in TURNS}
        for case in np.random.default_rng(0).permutation(np.repeat(*zip(*TURNS.items()))):
            seconds = every[case].seconds()
            plain.append(every["off"].seconds())
            ratios[case].append(seconds / np.mean(plain[-2:]))
        for case in CASES:
            with every[case], contextlib.closing(every[case].recorder) as recorder:
                assert recorder.is_on
        hvd.barrier()
        trial = create_trial(f"{folder}/reductions")
        gradients = trial.tensor_names(step=TURNS["reductions"], collection="gradients")
        assert len(gradients) == 8, gradients
        hvd.barrier()
    off = 1e6 * np.median(plain)
    times = {case: off * np.median(each) for case, each in ratios.items()}
    saving, comparing = (times[case] - times["ordinary"] for case in ("saving", "comparing"))
    defaults = times["ordinary"] + saving / SAVE_INTERVAL + comparing / DIVERGENCE_INTERVAL
    report("debugger_step", 0, {"off": off, "defaults": defaults, **times})


if __name__ == "__main__":
    main()
