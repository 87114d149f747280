"""What quantized gradients do to training, on two hosts.

mpirun -np 2 python benchmarks/convergence.py seeds|many_seeds|time_to_loss

`seeds` trains two models with each compression, from the same seeds. `many_seeds` does so with int8
alone, from five times as many. `time_to_loss` is for a slow link: DDP on Gloo with its fp16 hook
sets a loss, and the others train until they reach it.
"""

import statistics
import sys
import time

import horovod.torch as hvd
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import text_model
from racing import gloo, report, require_equal_weights, slowest, small_cnn
from ringfuse.cnn import load_fashion_mnist

SEEDS, STEPS, STEPS_BETWEEN_LOSSES = range(5), 400, 20


def distributed(optimizer, model, compression):
    compressor = getattr(hvd.Compression, compression)
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), compressor)


def anneal(optimizer, learning_rate, step):
    optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 20, 1 - step / STEPS)


def cnn_accuracy(seed, compression):
    images, labels, test_images, test_labels = map(torch.tensor, load_fashion_mnist())
    model = small_cnn(seed=seed)
    optimizer = distributed(torch.optim.Adam(model.parameters()), model, compression)
    own = torch.randperm(len(images))[hvd.rank() :: hvd.size()]
    for step, chosen in zip(range(STEPS), own.split(32)):
        anneal(optimizer, 2e-3, step)
        optimizer.zero_grad()
        scores = model(images[chosen, None] / 255)
        nn.functional.cross_entropy(scores, labels[chosen].long()).backward()
        optimizer.step()
    require_equal_weights(model)
    with torch.no_grad():
        own = torch.arange(len(test_images))[hvd.rank() :: hvd.size()]
        guesses = torch.cat([model(test_images[i, None] / 255).argmax(1) for i in own.split(100)])
    return 100 * float(hvd.allreduce((guesses == test_labels[own]).double().mean()))


def text_loss(seed, compression):
    model = text_model.Transformer(seed)
    optimizer = distributed(torch.optim.AdamW(model.parameters()), model, compression)
    for step, batch in zip(range(STEPS), text_model.batches(seed)):
        anneal(optimizer, text_model.LEARNING_RATE, step)
        text_model.take_step(model, optimizer, batch)
    require_equal_weights(model)
    return text_model.validation_loss(model)


def mean_and_error(name, differences):
    error = statistics.stdev(differences) / len(differences) ** 0.5
    return {name: statistics.mean(differences), f"{name}_error": error}


def seeds():
    for measure in cnn_accuracy, text_loss:
        exact = [measure(seed, "none") for seed in SEEDS]
        figures = {"exact": statistics.mean(exact)}
        for compression in "int8", "int4":
            differences = [measure(seed, compression) - exact[seed] for seed in SEEDS]
            figures |= mean_and_error(compression, differences)
        report(measure.__name__, 0, figures)


def many_seeds():
    for measure in cnn_accuracy, text_loss:
        pairs = [(measure(seed, "none"), measure(seed, "int8")) for seed in range(5 * len(SEEDS))]
        report(measure.__name__, 0, mean_and_error("int8", [ours - exact for exact, ours in pairs]))


def curve_of(name, steps, goal=0.0):
    """The validation loss after so many seconds of training, until it reaches `goal`."""
    model = trained = text_model.Transformer(0)
    optimizer = torch.optim.AdamW(model.parameters(), text_model.LEARNING_RATE)
    if name == "gloo_fp16":
        trained = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        trained.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif name == "gloo_powersgd":
        # With several buckets its chained collectives come in different orders on Gloo.
        trained = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=100)
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=10)
        trained.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        optimizer = distributed(optimizer, model, name)
    curve, seconds, batches = [], 0, text_model.batches(0)
    for _ in range(steps // STEPS_BETWEEN_LOSSES):
        start = time.perf_counter()
        for _ in range(STEPS_BETWEEN_LOSSES):
            text_model.take_step(trained, optimizer, next(batches))
        seconds += slowest(time.perf_counter() - start)
        curve.append((seconds, text_model.validation_loss(model)))
        if curve[-1][1] <= goal:
            break
    require_equal_weights(model)
    return curve


def seconds_to(goal, curve):
    for (before, above), (after, below) in zip(curve, curve[1:]):
        if below <= goal:
            return before + (after - before) * (above - goal) / (above - below)
    return float("inf")


def time_to_loss():
    with gloo():
        curves = {"gloo_fp16": curve_of("gloo_fp16", 300)}
        # Not its last loss, which is one noisy point.
        goal = statistics.mean(loss for _, loss in curves["gloo_fp16"][-3:])
        for name in "int8", "int4", "gloo_powersgd":
            curves[name] = curve_of(name, 900, goal)
    seconds = {name: seconds_to(goal, curve) for name, curve in curves.items()}
    report("time_to_loss", 0, {**seconds, "goal": goal, "curves": curves})


if __name__ == "__main__":
    torch.set_num_threads(1)
    hvd.init()
    {"seeds": seeds, "many_seeds": many_seeds, "time_to_loss": time_to_loss}[sys.argv[1]]()
