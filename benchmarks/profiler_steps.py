"""Times the examples' training steps under the profiler, outside its windows.

mpirun -np 2 python benchmarks/profiler_steps.py torch|tensorflow

Single steps with the hooks alternate with steps from which they have been taken out. The engine's
phase_timer and the threads that sample and write cannot be switched so, and their time is added.
"""

import contextlib
import functools
import itertools
import os
import runpy
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from debugger_steps import BATCH, EXAMPLES, on_tensorflow
from racing import report
from ringfuse._base.environment import PROFILE_VARIABLE, profile_spec
from ringfuse._base.threads import in_thread
from ringfuse._capture import patching
from ringfuse._comm import observers, world
from ringfuse.profiler._config import LaunchSpec
from ringfuse.profiler._profile import Profile
from ringfuse.profiler._record.sampler import sample
from training_steps import trainer

TURNS, WARM_UP = 1000, 30
HOOKS = module._global_forward_pre_hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks
wrapped = []


def note_wrap(original, owner, name, around):
    original(owner, name, around)
    wrapped.append((owner, name, getattr(owner, name)))


@contextlib.contextmanager
def hooks(are_in):
    """Both ways set every attribute, since that empties Python's caches."""
    taken = [{} if are_in else dict(each) for each in HOOKS]
    for owner, name, wrapper in wrapped:
        setattr(owner, name, wrapper if are_in else wrapper.__wrapped__)
    for registry in () if are_in else HOOKS:
        registry.clear()
    yield
    for registry, own in zip(HOOKS, taken):
        registry.update(own)


def on_torch():
    model = runpy.run_path(str(EXAMPLES / "fashion_mnist_horovod.py"))["make_model"]()
    step = trainer(model, (BATCH, 1, 28, 28), distributed=True)
    loader = torch.utils.data.DataLoader(torch.zeros(1, 28, 28), BATCH, sampler=itertools.repeat(0))
    batches = iter(loader)
    return ["torch"], lambda: lambda: (next(batches), step())


def seconds_of(step, are_in):
    with hooks(are_in):
        start = time.perf_counter()
        step()
        hvd.barrier()
        return time.perf_counter() - start


def seconds_of_a_small_sum():
    def once(tensor):
        start = time.perf_counter()
        hvd.allreduce_(tensor)
        return time.perf_counter() - start

    return statistics.median(map(once, itertools.repeat(torch.zeros(4), 20_000)))


def cpu_seconds(threads):
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)


def measure(folder, frameworks, make_step):
    patching.wrap = functools.partial(note_wrap, patching.wrap)
    from ringfuse.profiler._record import automatic

    before = seconds_of_a_small_sum()
    os.environ[PROFILE_VARIABLE] = profile_spec(folder, {}, None)
    automatic.on_init(world.communicator(), time.monotonic())
    observers.recorder.phase_timer.keep_spans(False)
    engine = max(0, seconds_of_a_small_sum() - before)
    for name in frameworks:
        automatic.on_import(name, time.monotonic())
    stop, threads = threading.Event(), [observers.recorder._writer]
    if hvd.rank() == 0:
        threads.append(in_thread(sample, LaunchSpec(), Path(folder), "host", stop.wait))

    steps = {"on": make_step(), "off": make_step(), "control": make_step()}
    for case, _ in itertools.product(steps, range(WARM_UP)):
        seconds_of(steps[case], case == "on")
    start, used = time.perf_counter(), cpu_seconds(threads)
    plain, ratios = [seconds_of(steps["off"], False)], {"on": [], "control": []}
    for case in np.random.default_rng(0).permutation(["on", "on", "control"] * (TURNS // 2)):
        seconds = seconds_of(steps[case], case == "on")
        plain.append(seconds_of(steps["off"], False))
        ratios[case].append(seconds / np.mean(plain[-2:]))
    background = (cpu_seconds(threads) - used) / (time.perf_counter() - start)
    stop.set()
    observers.recorder._close()
    hvd.barrier()

    own = Profile(folder).ranks[hvd.rank()]
    assert own.steps == TURNS + WARM_UP - 2, own.steps
    off, on, control = np.median(plain), np.median(ratios["on"]), np.median(ratios["control"])
    # Each recorded step holds the plain ones that followed it.
    collectives = own.sums["transfers"] / (2 * sum(map(len, ratios.values())))
    shares = {"hooks": on - 1, "engine": engine * collectives / off, "background": background}
    return {"off": 1e6 * off, "whole": 1 + sum(shares.values()), **shares, "control": control - 1}


def main():
    torch.set_num_threads(1)
    hvd.init()
    setting = {"torch": on_torch, "tensorflow": on_tensorflow}[sys.argv[1]]()
    with tempfile.TemporaryDirectory() as own:
        report("profiler_step", 0, measure(hvd.broadcast_object(own), *setting))
        hvd.barrier()


if __name__ == "__main__":
    main()
