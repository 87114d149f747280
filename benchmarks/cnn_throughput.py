"""Trains the reference model beside the same model in PyTorch with DDP over Gloo, on one host.

mpirun -np 2 python benchmarks/cnn_throughput.py

Both start from the same weights and see the same batches, one thread a rank. PyTorch runs in both
of its memory formats, and the faster counts.
"""

import os
import statistics
import tempfile
import time
from typing import Callable

import numpy as np
import torch
from torch import nn

import ringfuse
from ringfuse import cnn

BATCH_SIZE = 128
LEARNING_RATE = 0.01
STEPS_PER_SAMPLE = 10
SAMPLES = 11

Step = Callable[[np.ndarray, np.ndarray], float]


def torch_step(weights: list[np.ndarray], memory_format: torch.memory_format) -> Step:
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1600, 1024), nn.ReLU(inplace=True), nn.Linear(1024, 10)),
    )
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.from_numpy, weights))))
    ddp = nn.parallel.DistributedDataParallel(
        model.to(memory_format=memory_format), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.SGD(ddp.parameters(), LEARNING_RATE, momentum=0.9)

    def step(images: np.ndarray, labels: np.ndarray) -> float:
        inputs = (torch.from_numpy(images).unsqueeze(1) / 255).to(memory_format=memory_format)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(ddp(inputs), torch.from_numpy(labels).long())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def race(steps: dict[str, Step]) -> dict[str, float]:
    """The median images/s of each, taking turns."""
    data = cnn.load_fashion_mnist()
    mine = slice(ringfuse.rank(), None, ringfuse.size())
    order = np.arange(SAMPLES * STEPS_PER_SAMPLE * BATCH_SIZE)
    rates: dict[str, list[float]] = {name: [] for name in steps}
    for sample in order.reshape(SAMPLES, STEPS_PER_SAMPLE, BATCH_SIZE):
        losses = []
        for name, step in steps.items():
            ringfuse.barrier()
            start = time.perf_counter()
            each = [step(data.train_images[b[mine]], data.train_labels[b[mine]]) for b in sample]
            seconds = ringfuse.allreduce(time.perf_counter() - start, op=ringfuse.Max)
            rates[name].append(sample.size / float(seconds))
            losses.append(statistics.mean(each))
        assert max(losses) < 1.05 * min(losses), f"the models have drifted apart: {losses}"
    return {name: statistics.median(each) for name, each in rates.items()}


def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    ringfuse.init()
    rank, size = ringfuse.rank(), ringfuse.size()
    model = cnn.Model(BATCH_SIZE // size)
    weights = list(model.parameters.values())
    with tempfile.TemporaryDirectory() as directory:
        store = f"file://{ringfuse.broadcast_object(directory)}/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
        rates = race(
            {
                "ringfuse": lambda x, y: (
                    model.train_step(x, y, BATCH_SIZE, LEARNING_RATE)[0] * size
                ),
                "torch, contiguous": torch_step(weights, torch.contiguous_format),
                "torch, channels_last": torch_step(weights, torch.channels_last),
            }
        )
        torch.distributed.destroy_process_group()
        ringfuse.barrier()
    if rank == 0:
        for name, rate in rates.items():
            print(f"{name:22}{rate:8.0f} images/s")
        ours = rates.pop("ringfuse")
        print(f"{ours / max(rates.values()):.2f}x PyTorch {torch.__version__} with DDP")


if __name__ == "__main__":
    main()
