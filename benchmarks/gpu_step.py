"""Times a training step on GPUs, and the host's share of it, beside DDP on torch's NCCL back end.

ringfuse run -np 8 python benchmarks/gpu_step.py
"""

import tempfile

import horovod.torch as hvd
import torch
import torch.distributed as dist
from torch import nn

from racing import race, require_equal_weights

TURNS, STEPS, CALLS = 5, 3, 20


def transformer():
    """25 million weights, in 96 tensors."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True) for _ in range(8))
    return nn.Sequential(*layers).cuda()


def flat_weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


class Trainer:
    def __init__(self, group=None, horovod=False):
        self.model = transformer()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-2)
        if group is not None:
            options = {"process_group": group, "gradient_as_bucket_view": True}
            self.model = nn.parallel.DistributedDataParallel(self.model, **options)
        if horovod:
            self.optimizer = hvd.DistributedOptimizer(self.optimizer, self.model.named_parameters())
        torch.manual_seed(1 + hvd.rank())
        self.inputs, self.targets = torch.randn(2, 32, 512, 512, device="cuda")

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.mse_loss(self.model(self.inputs), self.targets)
        loss.backward()
        self.optimizer.step()

    def steps_to_their_end(self):
        for _ in range(STEPS):
            self.step()
        torch.cuda.synchronize()


def say(title, figures, divisor=1):
    if hvd.rank() == 0:
        listed = ", ".join(f"{name} {value / divisor:.1f}" for name, value in figures.items())
        print(f"{title}: {listed}", flush=True)


def time_steps(groups):
    trainers = {"alone": Trainer(), "DistributedOptimizer": Trainer(horovod=True)}
    trainers |= {f"DDP on {name}": Trainer(group) for name, group in groups.items()}
    for trainer in trainers.values():
        trainer.steps_to_their_end()  # All have made their buckets after these.
    whole = race({name: each.steps_to_their_end for name, each in trainers.items()}, TURNS)
    say("A step, in ms", whole, 1e3 * STEPS)
    steps = {name: each.step for name, each in trainers.items()}
    say(
        "The host's time for a step, in ms",
        race(steps, 3 * TURNS, settle=torch.cuda.synchronize),
        1e3,
    )

    start = flat_weights(transformer())
    wanted = flat_weights(trainers["DDP on nccl"].model) - start
    for name in "DistributedOptimizer", "DDP on ringfuse":
        require_equal_weights(trainers[name].model)
        error = (flat_weights(trainers[name].model) - start - wanted).norm() / wanted.norm()
        assert error < 0.01, f"{name} is {error:.1%} from DDP on NCCL"


def time_calls(groups):
    tensor = torch.ones(1 << 10, device="cuda")
    calls = {"hvd.allreduce_": lambda: hvd.allreduce_(tensor)}
    for name, group in groups.items():
        calls[f"all_reduce on {name}"] = lambda g=group: dist.all_reduce(
            tensor, dist.ReduceOp.AVG, g
        )
    say(
        "The host's time for a call, in us",
        race(calls, 3 * TURNS, CALLS, settle=torch.cuda.synchronize),
    )
    assert (tensor - 1).abs().max() < 1e-3


def main():
    hvd.init()
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    with tempfile.TemporaryDirectory() as directory:
        store = f"file://{hvd.broadcast_object(directory)}/store"
        dist.init_process_group("nccl", store, rank=hvd.rank(), world_size=hvd.size())
        groups = {"nccl": dist.group.WORLD, "ringfuse": dist.new_group(backend="ringfuse")}
        if hvd.rank() == 0:
            print(
                f"# {hvd.size()} ranks on {torch.cuda.get_device_name()}, torch {torch.__version__}"
            )
        time_calls(groups)
        time_steps(groups)
        dist.destroy_process_group()
        hvd.barrier()


if __name__ == "__main__":
    main()
