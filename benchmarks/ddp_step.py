"""Times a CNN's training step under DDP on Gloo and on Ringfuse, and with no communication.

Run it under torchrun. The three take turns in one job, so that a noisy moment hurts all alike.
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import ringfuse.torch  # noqa: F401  Older torch finds the back end only after this import.
from racing import small_cnn

TURNS, STEPS = 30, 5


def trainer(group):
    model = small_cnn()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if group is not None:
        options = {"process_group": group, "gradient_as_bucket_view": True}
        model = nn.parallel.DistributedDataParallel(model, **options)
    torch.manual_seed(1 + dist.get_rank())
    images, labels = torch.randn(32, 1, 28, 28), torch.randint(10, (32,))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return model, step


def main():
    torch.set_num_threads(1)
    dist.init_process_group("ringfuse")
    groups = {"alone": None, "gloo": dist.new_group(backend="gloo"), "ringfuse": dist.group.WORLD}
    trainers = {name: trainer(group) for name, group in groups.items()}
    seconds = torch.zeros(len(trainers), TURNS)
    for turn in range(TURNS):
        for row, (_, step) in enumerate(trainers.values()):
            step()
            dist.barrier()
            start = time.perf_counter()
            for _ in range(STEPS):
                step()
            seconds[row, turn] = (time.perf_counter() - start) / STEPS
    weights = (list(trainers[name][0].parameters()) for name in ("gloo", "ringfuse"))
    torch.testing.assert_close(*weights)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        for name, times in zip(trainers, seconds.tolist()):
            print(f"{name:<9}{1e3 * statistics.median(times):6.1f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
