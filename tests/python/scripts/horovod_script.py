"""A script for Horovod, which knows nothing of Ringfuse, and the numbers that it gives.

`data/horovod-N-ranks.json` holds what real Horovod 0.28.1 (with torch 2.1) printed for
`mpirun -np N python horovod_script.py`. Inputs come from NumPy, whose legacy generator is fixed.
"""

import json
import warnings

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn


def draw(*shape, seed=0, dtype=torch.float64):
    random = np.random.RandomState([seed, hvd.rank()])
    return torch.tensor(random.uniform(-8, 8, shape)).to(dtype)


def reductions():
    ops = {"Average": hvd.Average, "Sum": hvd.Sum, "Min": hvd.Min, "Max": hvd.Max}
    for dtype in torch.int32, torch.int64, torch.float32, torch.float64:
        for name, op in {**ops, "Product": hvd.Product}.items():
            yield f"allreduce {name} {dtype}", hvd.allreduce(draw(4, dtype=dtype), op=op)
        scales = {"prescale_factor": 0.75, "postscale_factor": 2.5}
        yield f"scaled {dtype}", hvd.allreduce(draw(4, dtype=dtype), op=hvd.Sum, **scales)
        yield f"reducescatter {dtype}", hvd.reducescatter(draw(5, 2, dtype=dtype))
    eighths = draw(4, dtype=torch.int32) / 8  # Exact in float16, however the sum rounds.
    yield "fp16", hvd.allreduce(eighths, op=hvd.Sum, compression=hvd.Compression.fp16)
    yield "scalar", hvd.allreduce(draw())
    yield "grouped", hvd.grouped_allreduce([draw(2), draw(1, 3, seed=1)], op=hvd.Sum)
    yield "grouped in place", hvd.grouped_allreduce_([draw(2), draw(1, 3, seed=1)])
    entries = torch.sparse_coo_tensor([[0, hvd.rank()]], draw(2, 2), (4, 2))
    yield "sparse", hvd.sparse_allreduce_async(entries, "sparse", hvd.Average)().to_dense()
    if hvd.size() == 2:
        yield "Adasum", hvd.allreduce(draw(6), op=hvd.Adasum)


def gradients():
    rank, size = hvd.rank(), hvd.size()
    splits = [(rank + peer) % 3 for peer in range(size)]
    scales = {"prescale_factor": 0.5, "postscale_factor": 3.0}
    calls = {
        "allreduce": (3, lambda x: [hvd.allreduce(x)]),
        "allreduce Sum": (3, lambda x: [hvd.allreduce(x, op=hvd.Sum, **scales)]),
        "allreduce Max": (3, lambda x: [hvd.allreduce(x, op=hvd.Max)]),
        "grouped_allreduce": (2, lambda x: hvd.grouped_allreduce([x, x * x])),
        "allgather": (rank + 1, lambda x: [hvd.allgather(x)]),
        "grouped_allgather": (rank + 1, lambda x: hvd.grouped_allgather([x, x[:1] * 2])),
        "broadcast": (2, lambda x: [hvd.broadcast(x, size - 1)]),
        "alltoall": (size, lambda x: [hvd.alltoall(x)]),
        "alltoall splits": (sum(splits), lambda x: hvd.alltoall(x, splits)),
        "reducescatter": (5, lambda x: [hvd.reducescatter(x, **scales)]),
        "reducescatter Sum": (5, lambda x: [hvd.reducescatter(x, op=hvd.Sum, **scales)]),
        "grouped_reducescatter": (4, lambda x: hvd.grouped_reducescatter([x, -x], op=hvd.Sum)),
    }
    for name, (rows, call) in calls.items():
        x = draw(rows, 2).requires_grad_()
        outputs = call(x)
        sum((y * draw(*y.shape, seed=5 + k)).sum() for k, y in enumerate(outputs)).backward()
        yield f"gradient of {name}", [*outputs, x.grad]


def train(make, passes=1, clip=False, sparse=False, **options):
    layers = [nn.Embedding(5, 2, sparse=sparse), nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)]
    model = nn.Sequential(*layers).double()
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = draw(*parameter.shape, seed=seed) / 8
    optimizer = hvd.DistributedOptimizer(
        make(model.parameters(), lr=0.05 * (hvd.rank() + 1)),
        model.named_parameters(),
        backward_passes_per_step=passes,
        **options,
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    for group in optimizer.param_groups:
        group["lr"] = hvd.broadcast_object(group["lr"], 0, name="lr")
    for step in range(4):
        optimizer.zero_grad()
        for part in range(passes):
            words = draw(3, seed=10 * step + part).abs().long() % 5
            (model(words) - draw(3, 1, seed=step) / 8).square().mean().backward()
        if clip:
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if clip == "skip":
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()
        if step == 1 and "op" not in options:
            hvd.broadcast_optimizer_state(optimizer, root_rank=0, model=model)
    return [parameter.detach() for parameter in model.parameters()]


def optimizers():
    sgd, adam = torch.optim.SGD, torch.optim.AdamW
    yield "AdamW", train(adam)
    yield "Sum", train(sgd, op=hvd.Sum)
    yield "accumulation", train(sgd, passes=3)
    yield "accumulated Sum", train(sgd, passes=2, op=hvd.Sum)
    yield "predivide", train(sgd, gradient_predivide_factor=4.0)
    yield "groups", train(sgd, groups=2)
    yield "clipping", train(sgd, clip="skip")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield "reduced twice", train(sgd, clip="again", op=hvd.Sum)
    yield "warnings", sum("without optimizer.skip_synchronize()" in str(w.message) for w in caught)
    yield "sparse embedding", train(sgd, sparse=True)
    yield "sparse_as_dense", train(sgd, sparse=True, sparse_as_dense=True)
    if hvd.size() == 2:
        yield "Adasum of steps", train(adam, op=hvd.Adasum)


def joining():
    steps = [hvd.allreduce(draw(2, seed=step), name="uneven") for step in range(hvd.rank() + 1)]
    hvd.join()
    yield "join", steps
    yield "objects", hvd.allgather_object([hvd.rank(), hvd.local_rank(), hvd.cross_size()])


def plain(value):
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, torch.Tensor):
        values = [float(f"{x:.10g}") for x in value.detach().flatten().tolist()]
        return [str(value.dtype), list(value.shape), values]
    return value


def numbers():
    """By case, what each rank got."""
    parts = reductions, gradients, optimizers, joining
    mine = {name: [type(value).__name__, plain(value)] for part in parts for name, value in part()}
    everyone = hvd.allgather_object(mine)
    return {name: [theirs[name] for theirs in everyone] for name in mine}


if __name__ == "__main__":
    hvd.init()
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in numbers().items()]
    if hvd.rank() == 0:
        print("{\n" + ",\n".join(lines) + "\n}")
