"""Times training steps with `DistributedOptimizer` beside the same with no communication.

mpirun -np 2 python benchmarks/training_steps.py cnn|overlap

`cnn` is for one host. `overlap` is for a slow link: its batch is sized to make backward take about
as long as the transfer.
"""

import contextlib
import sys
import tempfile

import horovod.torch as hvd
import torch
from torch import nn

from racing import gloo, race, report, require_equal_weights, small_cnn


def loss_of(model, *shape):
    torch.manual_seed(1 + hvd.rank())
    inputs, labels = torch.randn(shape), torch.randint(10, shape[:1])
    return lambda: nn.functional.cross_entropy(model(inputs), labels)


def trainer(model, shape, distributed=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if distributed:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    loss = loss_of(model, *shape)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


@contextlib.contextmanager
def timeline():
    with tempfile.TemporaryDirectory() as directory:
        hvd.start_timeline(f"{directory}/timeline.json")
        yield
        hvd.stop_timeline()


def cnn():
    shape, model = (32, 1, 28, 28), small_cnn()
    ours = trainer(model, shape, distributed=True)
    with gloo():
        ddp = nn.parallel.DistributedDataParallel(small_cnn(), gradient_as_bucket_view=True)
        steps = {"alone": trainer(small_cnn(), shape), "ringfuse": ours, "timeline": ours}
        times = race({**steps, "gloo": trainer(ddp, shape)}, 31, 5, {"timeline": timeline})
    require_equal_weights(model)
    report("cnn_step", 0, times)


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(*(part for _ in range(12) for part in (nn.Linear(1024, 1024), nn.Tanh())))


def overlap():
    model, lone = perceptron(), perceptron()
    zeros = [torch.zeros_like(parameter) for parameter in model.parameters()]

    def parts(batch):
        loss = loss_of(lone, batch, 1024)
        return {
            "forward": loss,
            "both_passes": lambda: (lone.zero_grad(), loss().backward()),
            "transfer": lambda: hvd.grouped_allreduce_(zeros),
        }

    trial = race(parts(512), 3)
    shape = (round(512 * trial["transfer"] / (trial["both_passes"] - trial["forward"])), 1024)
    steps = {"alone": trainer(lone, shape), "ringfuse": trainer(model, shape, distributed=True)}
    times = race({**parts(shape[0]), **steps}, 7)
    require_equal_weights(model)
    backward = times["both_passes"] - times["forward"]
    hidden = times["alone"] + times["transfer"] - times["ringfuse"]
    figures = {"backward": backward, "hidden": hidden, "shorter": min(backward, times["transfer"])}
    report("overlap", sum(4 * each.numel() for each in zeros), {**times, **figures})


if __name__ == "__main__":
    torch.set_num_threads(1)
    hvd.init()
    {"cnn": cnn, "overlap": overlap}[sys.argv[1]]()
