"""A byte-level transformer of 0.87 million weights, on the text of Python's language reference.

As a script, it trains with no compression of its own, and reports the time of a step.
"""

import time
from pydoc_data.topics import topics

import horovod.torch as hvd
import torch
from torch import nn

from racing import report

WIDTH, LAYERS, BATCH, LENGTH = 128, 4, 4, 64
LEARNING_RATE = 2e-3

# Topics quote each other, so only a paragraph's first copy counts. Every tenth is held out.
_PARAGRAPHS = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
TRAINING, VALIDATION = (
    torch.tensor(list("\n\n".join(part).encode()))
    for part in ([p for i, p in enumerate(_PARAGRAPHS) if i % 10], _PARAGRAPHS[::10])
)


class Transformer(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        sizes, options = (WIDTH, 4, 4 * WIDTH, 0.0), {"batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(*sizes, **options) for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    def forward(self, windows):
        """The loss of predicting each byte from those before it."""
        x = self.bytes(windows[:, :-1]) + self.places.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten())


def batches(seed):
    generator = torch.Generator().manual_seed(100 * seed + hvd.rank())
    windows = TRAINING.unfold(0, LENGTH + 1, 1)
    while True:
        yield windows[torch.randint(len(windows), (BATCH,), generator=generator)]


@torch.no_grad()
def validation_loss(model):
    windows = VALIDATION.unfold(0, LENGTH + 1, LENGTH)[:256]
    return float(hvd.allreduce(model(windows.chunk(hvd.size())[hvd.rank()])))


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()


def main(steps=40, warm_up=5):
    torch.set_num_threads(1)
    hvd.init()
    model = Transformer(0)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    ends = []
    for _, batch in zip(range(steps), batches(0)):
        take_step(model, optimizer, batch)
        ends.append(time.perf_counter())
    report("text_step", 0, {"seconds": (ends[-1] - ends[warm_up]) / (steps - 1 - warm_up)})


if __name__ == "__main__":
    main()
