"""Times a step of a transformer of 12 million weights under DDP and FSDP2, on each back end.

`alone` has no communication. `fsdp_fake` is on torch's back end that moves nothing.
"""

import horovod.torch as hvd
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from racing import gloo, race, report, require_equal_weights

VOCABULARY, WIDTH, LAYERS, TOKENS, TURNS = 2048, 384, 6, (4, 64), 9
NAMES = "alone", "ddp_ringfuse", "ddp_gloo", "fsdp_ringfuse", "fsdp_gloo", "fsdp_fake"


def trainer(name):
    kind, _, backend = name.partition("_")
    torch.manual_seed(0)
    sizes = WIDTH, WIDTH // 64, 4 * WIDTH
    blocks = [
        nn.TransformerEncoderLayer(*sizes, 0.0, batch_first=True, norm_first=True)
        for _ in range(LAYERS)
    ]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    group = dist.new_group(backend=backend) if backend else None
    if kind == "fsdp":
        mesh = DeviceMesh.from_group(group, "cpu")
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    if kind == "ddp":
        options = {"process_group": group, "gradient_as_bucket_view": True}
        model = nn.parallel.DistributedDataParallel(model, **options)
    tokens = torch.randint(VOCABULARY, TOKENS, generator=torch.Generator().manual_seed(hvd.rank()))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    return model, step


def shards_of(model):
    return [parameter.to_local() for parameter in model.parameters()]


def main():
    torch.set_num_threads(1)
    hvd.init()
    with gloo():
        models, steps = zip(*map(trainer, NAMES))
        figures = race(dict(zip(NAMES, steps)), TURNS)
        model = dict(zip(NAMES, models))
        require_equal_weights(model["ddp_ringfuse"])
        torch.testing.assert_close(shards_of(model["fsdp_ringfuse"]), shards_of(model["fsdp_gloo"]))
        report("lm_step", 0, figures)


if __name__ == "__main__":
    main()
