"""The debugger over a long run: the training process's memory, and the time to open the run."""

import json
import statistics
import tempfile
import time

import psutil
import smdebug.pytorch as smd
import torch

SHORT, LONG, TURNS = 10_000, 100_000, 7


def train(folder, steps):
    """Returns the resident MiB after each tenth of the steps."""
    model, criterion, sizes = torch.nn.Linear(8, 8), torch.nn.MSELoss(), []
    hook = smd.Hook(folder, save_config=smd.SaveConfig(save_interval=1), save_all=True)
    hook.register_module(model)
    hook.register_loss(criterion)
    for step in range(1, steps + 1):
        criterion(model(torch.ones(2, 8)), torch.zeros(2, 8)).backward()
        if step % (steps // 10) == 0:
            sizes.append(psutil.Process().memory_info().rss / 2**20)
    hook.close()
    return sizes


def seconds_to_open(folder, steps):
    start = time.perf_counter()
    trial = smd.create_trial(folder)
    assert len(trial.steps()) == steps
    assert trial.tensor("Linear_input_0").value(steps - 1).sum() == 16
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        sizes = train(f"{folder}/{LONG}", LONG)
        train(f"{folder}/{SHORT}", SHORT)
        turns = [[seconds_to_open(f"{folder}/{n}", n) for n in (SHORT, LONG)] for _ in range(TURNS)]
    short, long = map(statistics.median, zip(*turns))
    figures = {"short": short, "long": long, "grown_mib": sizes[-1] - sizes[0]}
    print(json.dumps({"race": "debugger_run", "bytes": 0, **figures}))


if __name__ == "__main__":
    main()
