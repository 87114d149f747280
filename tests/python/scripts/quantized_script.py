"""Knows nothing of compression. Prints how far each of its averages is from the exact one."""

import copy
import io
import json
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["RANK"])
INPUTS = [torch.sin(torch.arange(64_000.0) + rank) for rank in range(2)]


def error_of(average):
    return float((average - sum(INPUTS) / 2).abs().max())


def layer():
    return torch.nn.Linear(64_000, 1, bias=False)


def error_in_gradient(model):
    model.zero_grad()
    model(INPUTS[RANK]).sum().backward()
    return error_of(next(model.parameters()).grad)


def allreduce_hook(_, bucket):
    """With no callback, which torch 2.1's Gloo can deadlock on when its group is destroyed."""
    dist.all_reduce(bucket.buffer().div_(2))
    (done := torch.futures.Future()).set_result(bucket.buffer())
    return done


def ddp():
    with_hook, total = DistributedDataParallel(layer()), INPUTS[RANK].clone()
    with torch.no_grad():
        with_hook(total)
    with_hook.register_comm_hook(None, allreduce_hook)
    dist.all_reduce(total)
    # Not last: torch 2.1 deadlocks if a group is destroyed while Gloo's thread wants the GIL.
    own_hook = error_in_gradient(with_hook)
    error = error_in_gradient(model := DistributedDataParallel(layer()))
    torch.save(model, io.BytesIO())
    return {
        "ddp": error,
        "copy": error_in_gradient(copy.deepcopy(model)),
        "own_hook": own_hook,
        "all_reduce": error_of(total / 2),
    }


def buckets():
    """MiB in each bucket of a model of 8 MiB, once DDP has made its lasting ones."""

    def sizes_with(**options):
        layers = (torch.nn.Linear(512, 512, bias=False) for _ in range(8))
        model = DistributedDataParallel(torch.nn.Sequential(*layers), **options)
        for _ in range(2):
            model(torch.ones(512)).sum().backward()
        return [
            each.buffer().numel() >> 18 for each in model.reducer._get_zeros_like_grad_buckets()
        ]

    return {"default_buckets": sizes_with(), "own_buckets": sizes_with(bucket_cap_mb=8)}


def compiled():
    model = torch.compile(DistributedDataParallel(layer()), backend="aot_eager")
    with warnings.catch_warnings(record=True) as caught:
        error = error_in_gradient(model)
    return {"compiled": error, "warnings": [str(each.message) for each in caught]}


def misspelt():
    try:
        DistributedDataParallel(layer(), find_unused_parameter=True)
    except TypeError as error:
        return {"misspelt": str(error)}


def join():
    try:
        DistributedDataParallel(layer()).join(divide_by_initial_world_size=False)
    except NotImplementedError as error:
        return {"join": str(error)}


def horovod():
    import horovod.torch as hvd

    hvd.init()
    model = layer()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 1), model.named_parameters(), hvd.Compression.none
    )
    errors = {"optimizer": error_in_gradient(model)}
    optimizer.step()
    return {**errors, "allreduce": error_of(hvd.allreduce(INPUTS[RANK]))}


dist.init_process_group("gloo")
results = {key: error for name in sys.argv[1:] for key, error in globals()[name]().items()}
dist.destroy_process_group()
if RANK == 0:
    print(json.dumps(results))
