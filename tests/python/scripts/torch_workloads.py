"""Plain PyTorch on Gloo, with no word of Ringfuse: torch_workloads.py FOLDER WORKLOAD...

Rank 0 saves each workload's losses, weights and seconds a step in FOLDER/WORKLOAD.pt.
"""

import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

FOLDER = Path(sys.argv[1])
SAVED = FOLDER / "checkpoint"
WIDTH, STEPS = int(os.environ.get("WIDTH", 16)), int(os.environ.get("STEPS", 4))
POISONED = os.environ.get("POISONED")  # In that step, one gradient of rank 1 is infinite.


def network():
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, 4 * WIDTH), nn.Tanh(), nn.Linear(4 * WIDTH, WIDTH)
    return nn.Sequential(*layers).double()


def batch(step, seed):
    generator = torch.Generator().manual_seed(100 * step + seed)
    return torch.randn(8, WIDTH, generator=generator, dtype=torch.float64)


def whole(tensor):
    return getattr(tensor, "full_tensor", tensor.detach)().detach().clone()


def repeat(take_step):
    seconds = []
    for step in range(STEPS):
        began = time.perf_counter()
        take_step(step)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def train(model, take_loss):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []

    def take_step(step):
        optimizer.zero_grad()
        losses.append(take_loss(step))
        optimizer.step()

    seconds = repeat(take_step)
    return {"losses": losses, "weights": list(map(whole, model.parameters())), "seconds": seconds}


def regress(model, seed):
    def take_loss(step):
        x = batch(step, seed)
        if str(step) == POISONED and dist.get_rank() == 1:
            x[0, 0] = torch.inf  # Tanh makes all that follows finite again.
        loss = nn.MSELoss()(model(x), batch(step + 50, seed))
        loss.backward()
        return loss.item()

    result = train(model, take_loss)
    with torch.no_grad():
        nn.MSELoss()(model.eval()(batch(0, seed)), batch(50, seed))
    return result


def ddp():
    return regress(DistributedDataParallel(network()), dist.get_rank())


def compiled_ddp():
    model = torch.compile(DistributedDataParallel(network()), backend="aot_eager")
    return regress(model, dist.get_rank())


def compiled_collective():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def add_up(x):
        dist.all_reduce(y := 2 * x, group=dist.group.WORLD)
        return y + 1

    return {"weights": [add_up(batch(0, dist.get_rank()))]}


def sharded(shape=None, names=None):
    mesh = init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)
    model = network()
    for module in model[0], model:
        fully_shard(module, mesh=mesh)
    return model


def fsdp2():
    return regress(sharded(), dist.get_rank())


def hsdp():
    model = sharded((2, dist.get_world_size() // 2), ("replicate", "shard"))
    return regress(model, dist.get_rank())


def tensor_parallel():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return regress(parallelize_module(network(), mesh, plan), 0)


def pipelining():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    size = dist.get_world_size()
    rank, part = dist.get_rank(), network()
    stage = PipelineStage(part, rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.MSELoss())

    def take_loss(step):
        losses = []
        inputs = [batch(step, 0)] if rank == 0 else []
        schedule.step(*inputs, target=batch(step + 50, 0), losses=losses)
        shared = [sum(each.item() for each in losses)]
        dist.broadcast_object_list(shared, size - 1)
        return shared[0]

    return train(part, take_loss)


def async_save():
    result = regress(model := sharded(), dist.get_rank())
    seconds = repeat(lambda _: dcp.async_save(model.state_dict(), checkpoint_id=SAVED).result())
    return {**result, "seconds": seconds}


def load():
    """What `async_save` wrote, on another number of ranks."""
    model = sharded()
    seconds = repeat(lambda _: dcp.load(model.state_dict(), checkpoint_id=SAVED))
    return {"weights": list(map(whole, model.parameters())), "seconds": seconds}


dist.init_process_group("gloo")
for name in sys.argv[2:]:
    result = globals()[name]()
    result["back end"] = type(dist.group.WORLD._get_backend(torch.device("cpu"))).__module__
    if dist.get_rank() == 0:
        torch.save(result, FOLDER / f"{name}.pt")
dist.destroy_process_group()
