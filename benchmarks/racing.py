"""Times contestants in turns, so that a noisy moment hurts all alike. Horovod can run it too."""

import contextlib
import json
import os
import statistics
import tempfile
import time

import horovod.torch as hvd
import torch


def slowest(seconds):
    return float(hvd.allreduce(torch.tensor(seconds, dtype=torch.float64), op=hvd.Max))


def race(contestants, turns, calls=1, settings=None, settle=lambda: None):
    """Each one's median microseconds a call, on the slowest rank.

    `settings` gives some of them a context manager to run in. `settle` ends what earlier calls left
    running.
    """
    times = {name: [] for name in contestants}
    for _ in range(turns):
        for name, call in contestants.items():
            with (settings or {}).get(name, contextlib.nullcontext)():
                call()  # Otherwise each pays for the caches as its rival left them.
                settle()
                slowest(0)
                start = time.perf_counter()
                for _ in range(calls):
                    call()
                times[name].append(slowest((time.perf_counter() - start) / calls))
    return {name: 1e6 * statistics.median(each) for name, each in times.items()}


def report(race, size, figures):
    if hvd.rank() == 0:
        print(json.dumps({"race": race, "bytes": size, **figures}), flush=True)


@contextlib.contextmanager
def gloo():
    """Runs `torch.distributed` on Gloo, over loopback or between test hosts."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if hvd.local_size() == hvd.size() else "eth0"
    with tempfile.TemporaryDirectory() as directory:
        store = f"file://{hvd.broadcast_object(directory)}/store"
        torch.distributed.init_process_group("gloo", store, rank=hvd.rank(), world_size=hvd.size())
        yield
        torch.distributed.destroy_process_group()
        slowest(0)


def small_cnn(in_place=False, seed=0):
    """The reference model, with 1.7 million weights."""
    torch.manual_seed(seed)
    nn = torch.nn
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(inplace=in_place), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(inplace=in_place), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1600, 1024), nn.ReLU(inplace=in_place), nn.Linear(1024, 10)),
    )


def require_equal_weights(model):
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    assert torch.equal(weights, hvd.broadcast(weights, 0)), "the ranks' weights have drifted apart"
