"""Times the reference model's step beside PyTorch's with DDP over Gloo, and beside one rank's.

mpirun -np 2 python benchmarks/cnn_throughput.py

All start from the same weights and see the same batches, one thread a rank. PyTorch runs in both
of its memory formats.
"""

import itertools
import os
import statistics

import numpy as np
import torch
from torch import nn

import ringfuse
from racing import gloo, race, report, small_cnn
from ringfuse import cnn
from ringfuse._comm.process_sets import communicator_of

BATCH_SIZE = 128
LEARNING_RATE = 0.01
TURNS, STEPS = 21, 5


def torch_step(weights, memory_format):
    model = small_cnn(in_place=True)
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.from_numpy, weights))))
    ddp = nn.parallel.DistributedDataParallel(
        model.to(memory_format=memory_format), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.SGD(ddp.parameters(), LEARNING_RATE, momentum=0.9)

    def step(images, labels):
        inputs = (torch.from_numpy(images).unsqueeze(1) / 255).to(memory_format=memory_format)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(ddp(inputs), torch.from_numpy(labels).long())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def lone_step(share):
    """Trains on this rank's share with no other rank."""
    sets = [ringfuse.add_process_set([rank]) for rank in range(ringfuse.size())]
    alone, model = communicator_of(sets[ringfuse.rank()]), cnn.Model(share)
    return lambda x, y: model._native.train_step(alone, x, y, share, LEARNING_RATE, 0.9)[0]


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    ringfuse.init()
    rank, size = ringfuse.rank(), ringfuse.size()
    data, share = cnn.load_fashion_mnist(), BATCH_SIZE // size
    model, lone = cnn.Model(share), lone_step(share)
    weights, losses = list(model.parameters.values()), {}

    def fed(name, step):
        starts, losses[name] = itertools.count(rank * share, BATCH_SIZE), []

        def call():
            batch = np.arange(share) + next(starts)
            losses[name].append(step(data.train_images[batch], data.train_labels[batch]))

        return call

    with gloo():
        together = {
            "ringfuse": lambda x, y: model.train_step(x, y, BATCH_SIZE, LEARNING_RATE)[0] * size,
            "torch_contiguous": torch_step(weights, torch.contiguous_format),
            "torch_channels_last": torch_step(weights, torch.channels_last),
        }
        steps = {**together, "one_rank": lone if rank == 0 else lambda x, y: 0, "apart": lone}
        times = race({name: fed(name, step) for name, step in steps.items()}, TURNS, STEPS)
    means = [statistics.mean(losses[name]) for name in together]
    assert max(means) < 1.05 * min(means), f"the models have drifted apart: {means}"
    report("reference_cnn", 0, times)


if __name__ == "__main__":
    main()
