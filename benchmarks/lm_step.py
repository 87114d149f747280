"""Times a step of a transformer of 12 million weights under DDP and FSDP2, on each back end.

mpirun -np 2 python benchmarks/lm_step.py one_host|slow_link

`alone` has no communication. `fsdp_fake` is on torch's back end that moves nothing. `small` gives
DDP the buckets that `--compression int8` does.
"""

import sys

import horovod.torch as hvd
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from racing import gloo, race, report, require_equal_weights
from ringfuse.torch import Compression, compression_hook
from ringfuse.torch._ddp import QUANTIZED_BUCKET_MIB

VOCABULARY, WIDTH, LAYERS, TOKENS, TURNS = 2048, 384, 6, (4, 64), 9
NAMES = {
    "one_host": ("ddp_ringfuse", "ddp_gloo", "fsdp_ringfuse", "fsdp_gloo", "fsdp_fake"),
    "slow_link": (
        *("optimizer", "optimizer__int8", "ddp_ringfuse_int8", "ddp_gloo_fp16"),
        *("ddp_ringfuse_int8_small", "ddp_gloo_fp16_small"),
    ),
}


def trainer(name):
    kind, backend, compression, small = f"{name}___".split("_")[:4]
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
        if small:
            options["bucket_cap_mb"] = QUANTIZED_BUCKET_MIB
        model = nn.parallel.DistributedDataParallel(model, **options)
        if compression:
            ours = compression_hook(getattr(Compression, compression))
            model.register_comm_hook(group, fp16_compress_hook if backend == "gloo" else ours)
    if kind == "optimizer":
        compressor = getattr(Compression, compression or "none")
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compressor)
    tokens = torch.randint(VOCABULARY, TOKENS, generator=torch.Generator().manual_seed(hvd.rank()))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    return model, step


def shards_of(model):
    return [parameter.to_local() for parameter in model.parameters()]


def main(where):
    torch.set_num_threads(1)
    hvd.init()
    names = "alone", *NAMES[where]
    with gloo():
        models, steps = zip(*map(trainer, names))
        figures = race(dict(zip(names, steps)), TURNS)
        model = dict(zip(names, models))
        for name in names:
            if name.startswith(("ddp", "optimizer")):
                require_equal_weights(model[name])
        if where == "one_host":
            shards = (shards_of(model[name]) for name in ("fsdp_ringfuse", "fsdp_gloo"))
            torch.testing.assert_close(*shards)
        report("lm_step", 0, figures)


if __name__ == "__main__":
    main(sys.argv[1])
